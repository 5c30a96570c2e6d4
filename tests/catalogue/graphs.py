import nnmod as nn
from catalogue import Entry


def create_residual_graph():
    x = nn.Linear(4, 3)()
    shared = nn.Linear(3, 3)
    return nn.gModule(x, nn.CAddTable()([x, shared(nn.Tanh()(shared(x)))]))


def create_table_graph():
    x = nn.Identity()()
    pair = nn.Identity()()
    unused = nn.Identity()()
    a, b = pair.split(2)
    branches = nn.ConcatTable(nn.Linear(3, 3), nn.Tanh(), nn.Sigmoid())(x)
    first, _, third = branches.split(3)
    total = nn.CAddTable()([a, first, third, first])
    return nn.gModule([x, pair, unused], [total, [b, nn.CAddTable()(pair)], total])


ENTRIES = [
    Entry(create_residual_graph, (2, 4)),
    Entry(create_table_graph, [(2, 3), [(2, 3), (2, 3)], (2, 1)]),
]

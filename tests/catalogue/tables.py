import nnmod as nn
from catalogue import Entry, positive

ENTRIES = [
    Entry(nn.CAddTensorTable, [(2, 3), [(2, 3), (2, 3)]]),
    Entry(nn.CSubTable, [(2, 3), (2, 3)]),
    Entry(nn.CDivTable, [(2, 3), positive(2, 3)]),
    Entry(nn.CMulTable, [(2, 3), (2, 3), (2, 3)]),
    Entry(nn.CMaxTable, [(2, 3), (2, 3), (2, 3)]),
    Entry(nn.CMinTable, [(2, 3), (2, 3), (2, 3)]),
    Entry(nn.MixtureTable, [(2, 3), [(2, 2), (2, 2), (2, 2)]]),
    Entry(lambda: nn.MixtureTable(-1), [(2, 3), (2, 2, 3)]),
    Entry(lambda: nn.JoinTable(0, 2), [(2, 1, 2), (2, 3, 2)]),
    Entry(lambda: nn.SplitTable(-2), (2, 3, 2)),
    Entry(lambda: nn.SelectTable(-1), [(2, 3), [(2, 1), (2, 2)]]),
    Entry(lambda: nn.NarrowTable(-3, 2), [(2, 3), [(2, 1)], (2, 2), (2, 3)]),
    Entry(nn.FlattenTable, [(2, 3), [(2, 1), [(2, 2)]]]),
    Entry(nn.ZipTable, [[(2, 3), (2, 1)], [(2, 2), (2, 4)], [(2, 1), (2, 1)]]),
    Entry(nn.ZipTableOneToMany, [(2, 3), [(2, 1), (2, 2)]]),
    # One pair gives (1,) and not a number; test_table_layers.py compares it with a batch.
    Entry(nn.DotProduct, [(2, 3), (2, 3)], per_sample=False),
    Entry(nn.CosineDistance, [(2, 3), (2, 3)], per_sample=False),
    Entry(lambda: nn.PairwiseDistance(1.5), [(2, 3), (2, 3)], per_sample=False),
    Entry(lambda: nn.MM(True, True), [(2, 3, 2), (2, 4, 3)]),
    Entry(nn.MM, [(2, 2, 3), (2, 3, 4)]),
    Entry(nn.MV, [(2, 2, 3), (2, 3)]),
    Entry(lambda: nn.MV(True), [(2, 2, 3), (2, 2)]),
]

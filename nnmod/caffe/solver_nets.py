"""Building the train net and the test nets of a solver definition."""

from .loading import build_net, read_net_definition
from .net import Net
from .prototxt import Definition, locate_errors
from .schema import Message, create_message

_TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")


def build_solver_nets(solver: Definition) -> tuple[Net, list[Net]]:
    """The train net, and the test nets that share its weights."""
    options = solver.message
    train_fields = list(filter(options.HasField, _TRAIN_NET_FIELDS))
    if len(train_fields) != 1:
        raise ValueError(
            f"{solver.get_location()}: expected exactly one of {', '.join(_TRAIN_NET_FIELDS)}, "
            f"got {', '.join(train_fields) or 'none'}"
        )
    train_source = solver.get_child(train_fields[0])
    test_sources = [
        solver.get_child(field, index)
        for field in ("test_net_param", "test_net")
        for index in range(len(getattr(options, field)))
    ]
    if train_fields[0] in ("net", "net_param"):  # a generic net serves the remaining test_iter
        test_sources += [train_source] * (len(options.test_iter) - len(test_sources))
    test_states = options.test_state or [create_message("NetState")] * len(test_sources)
    counts_match = len(test_sources) == len(options.test_iter) == len(test_states)
    if not counts_match or min(options.test_iter, default=1) < 1:
        raise ValueError(
            f"{solver.get_location('test_iter')}: each of the {len(test_sources)} test nets needs "
            "one positive test_iter, and one test_state if any has one; got test_iter "
            f"{list(options.test_iter)} and {len(options.test_state)} test_state"
        )
    train_net = _build_net(train_source, "TRAIN", options.train_state)
    test_nets = [
        _build_net(source, "TEST", state, train_net)
        for source, state in zip(test_sources, test_states, strict=True)
    ]
    return train_net, test_nets


def _build_net(
    source: Definition, phase: str, solver_state: Message, train_net: Net | None = None
) -> Net:
    """`source` holds an inline net, or the path of a prototxt."""
    state = create_message("NetState", phase=phase)
    definition = source
    if isinstance(path := source.message, str):
        try:
            definition = read_net_definition(path, state)
        except OSError as error:
            raise type(error)(
                f"{source.get_location()}: {error}. Paths are relative to the working directory"
            ) from error
    state.MergeFrom(definition.message.state)
    state.MergeFrom(solver_state)
    net = build_net(definition, state, () if train_net is None else train_net.params.keys())
    with locate_errors(definition.get_location()):
        if net.inputs:
            raise ValueError(
                f"a solver cannot fill the inputs {net.inputs}; "
                "use a data layer, such as HDF5Data or MemoryData"
            )
        if train_net is not None:
            net.share_with(train_net)
    return net

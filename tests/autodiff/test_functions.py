"""Each supported function equals NumPy's, has the right gradients, and exports to ONNX."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnmod as nn
from nnmod.autodiff.symbol import IMPLEMENTATIONS
from nnmod.trees import iter_leaves
from optim.runtime import portable

UNARY_NAMES = """absolute arccos arcsin arcsinh arctan arctanh cbrt ceil copy cos cosh deg2rad
degrees exp exp2 expm1 fabs floor isfinite isinf isnan log1p logical_not nan_to_num negative
ones_like positive rad2deg radians reciprocal rint round around sign sin sinh square tan tanh trunc
zeros_like""".split()  # noqa: SIM905
POSITIVE_NAMES = ["arccosh", "log", "log10", "log2", "sqrt"]
BINARY_NAMES = """add arctan2 copysign divide equal floor_divide fmax fmin fmod greater
greater_equal heaviside hypot less less_equal logaddexp logical_and logical_or logical_xor maximum
minimum multiply not_equal remainder subtract""".split()  # noqa: SIM905
REDUCTION_NAMES = """all amax amin any argmax argmin count_nonzero cumprod cumsum max mean min prod
std sum var""".split()  # noqa: SIM905

# x is (2, 3, 4) and y is (4,), both within (-1, 1).
EXPRESSIONS = [
    *(f"np.{name}(x)" for name in UNARY_NAMES),
    *(f"np.{name}(x + 2.5)" for name in POSITIVE_NAMES),
    *(f"np.{name}(x, y)" for name in BINARY_NAMES),
    *(f"np.{name}(x * y, axis=1)" for name in REDUCTION_NAMES),
    *(f"(x + 2) ** {exponent}" for exponent in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 2.5, "y")),
    "[2 ** x, x ** 5, np.power(x + 2, y), np.float_power(x + 2, y), np.arctan(9 * x)]",
    "[np.where(x > y, x, y), np.where(y > 0, 2, x), np.clip(x, -0.3, y), x.clip(max=0.2)]",
    "[((x > 0) & (y > 0)) * x, ((x > 0) | ~(y > 0)) - x, (x > 0) ^ (y > 0), (x > y)[0] & (y < 0)]",
    "[np.bitwise_and(x > 0, True), np.bitwise_or(x > 0, y > 0), np.bitwise_xor(x > 0, False)]",
    "[(x > 0).astype(float), np.astype(3 * x, int), np.full_like(x, 2.5), np.invert(x > 0)]",
    "[x.sum(), x.mean((0, 2), keepdims=True), x.var(-1, ddof=1), x.max(), x.prod((0, 2))]",
    "[x.argmax(), np.cumsum(y), np.add.reduce(x), (x > 0).sum(-1), y.sum() ** 2, y.sum().sum()]",
    "[np.linalg.norm(x, axis=-1), np.linalg.norm(y, 1), np.linalg.norm(x, np.inf, 1)]",
    "[np.linalg.norm(x), np.linalg.norm(y, 3), np.linalg.norm(y, 0)]",
    "[np.reshape(x, (4, -1)), x.T.reshape(6, 4), np.ravel(x), x.flatten(), np.squeeze(x[:1])]",
    "[np.transpose(x, (2, 0, 1)), np.swapaxes(x, 0, -1), np.moveaxis(x, 0, 2), x.mT]",
    "[np.expand_dims(x, (0, -1)), np.broadcast_to(y, (3, 4)), np.matrix_transpose(x)]",
    "[x[1], x[..., ::-2], x[:, None, 1:, -1], x[0, 1, 2], x[:, 1:] - x[:, :-1], y[3:0:-1]]",
    "[x[[1, 1, 0]], x[:, [[0, -1]], 1:], x[[0, 1], :, [3, 2]], x[0, :, [1, 2]], x[..., [2], [1]]]",
    "[x[:, [0, 2], None, [1, 1]], np.take(x, [2, 0], 1), x.take([5]), y[x.argmax(-1)]]",
    "np.take_along_axis(x, x.argmin(-1, keepdims=True), -1)",
    "[np.diagonal(x, 1, 1, 2), np.trace(x), np.tril(x), np.triu(x, 1), np.diff(x, 2)]",
    "[np.concatenate([x, 2 * x, np.ones((2, 1, 4))], 1), np.stack([y, x[0, 0]], -1)]",
    "[*np.split(x, 2, -1), *np.split(x, [1], 1), *np.array_split(y, 3), *np.unstack(x, axis=1)]",
    "[np.flip(x, 1), np.roll(x, (1, -1), (1, 2)), np.roll(x, 5), np.tile(y, (2, 3))]",
    "[np.repeat(x, 2, 1), np.repeat(y, [1, 0, 2, 1]), np.pad(y, 2, 'reflect')]",
    "np.pad(x, ((0, 0), (1, 0), (2, 1)), constant_values=3)",
    "[x @ y, y @ x.mT, y @ y, x @ x.mT, np.matmul(x[:, None], x.mT), np.ones((5, 3)) @ x]",
    "[np.dot(x, y), np.dot(x, x.mT), np.inner(x, x[0]), np.outer(y, x), np.vecdot(x, y)]",
    "[np.tensordot(x, x[0]), np.tensordot(x, x, ((0, 2), (0, 2)))]",
    "[np.einsum('bik,bjk,k->bji', x, x, y), np.einsum('...k,k', x, y), np.einsum('kji', x)]",
    "[np.einsum('bii->b', x[..., :3]), np.einsum('bik,j->jb', x, y), np.einsum('bik,bik', x, x)]",
    "x * np.ndim(x) / np.size(x) + np.shape(x)[1]",
]


class Expression(nn.AutoModule):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def computeOutput(self, input):
        return eval(self.source, {"np": np, "x": input[0], "y": input[1]})


def draw_inputs(seed=0):
    generator = np.random.default_rng(seed)
    return [generator.uniform(-0.95, 0.95, shape) for shape in [(2, 3, 4), (4,)]]


def assert_matches_numpy(actual, module, inputs, tolerance):
    pairs = zip(iter_leaves(actual), iter_leaves(module.computeOutput(inputs)), strict=True)
    for result, expected in pairs:
        assert result.shape == np.shape(expected)
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


def assert_gradients_match_differences(module, inputs):
    """Central differences of NumPy's own result, for each input element."""
    generator = np.random.default_rng(1)
    output = module.forward(inputs)
    weights = [generator.normal(size=y.shape) for y in iter_leaves(output)]
    gradients = module.backward(inputs, weights if isinstance(output, list) else weights[0])

    def compute_objective(array, index, step):
        original = array[index]
        array[index] += step
        results = iter_leaves(module.computeOutput(inputs))
        total = sum(np.sum(weight * y) for weight, y in zip(weights, results, strict=True))
        array[index] = original
        return total

    for array, gradient in zip(inputs, gradients, strict=True):
        differences = [
            (compute_objective(array, index, 1e-6) - compute_objective(array, index, -1e-6)) / 2e-6
            for index in np.ndindex(array.shape)
        ]
        np.testing.assert_allclose(gradient.ravel(), differences, rtol=1e-5, atol=1e-6)


def test_every_function_has_a_case():
    text = " ".join(EXPRESSIONS)
    assert {name for name in IMPLEMENTATIONS if f"np.{name}(" not in text} == {"expit", "getitem"}


@pytest.mark.parametrize("source", EXPRESSIONS)
def test_output_and_gradients_on_reference_backend(source):
    module = Expression(source).double()
    inputs = draw_inputs()
    with portable():
        assert_matches_numpy(module.forward(inputs), module, inputs, 1e-12)
        assert_gradients_match_differences(module, inputs)


def test_expit_is_supported():
    special = pytest.importorskip("scipy.special")

    class Sigmoid(nn.AutoModule):
        def computeOutput(self, input):
            return special.expit(input)

    x = draw_inputs()[0]
    np.testing.assert_allclose(Sigmoid().double().forward(x), special.expit(x))


@pytest.mark.parametrize(
    "source",
    [
        " + ".join(f"np.{name}(x)" for name in UNARY_NAMES),
        " + ".join(f"np.{name}(x, y)" for name in BINARY_NAMES),
        *(source for source in EXPRESSIONS if source.startswith("[")),
    ],
    ids=lambda source: source[:40],
)
def test_replay_on_new_input(source):
    module = Expression(source).double()
    module.backward(draw_inputs(2), module.forward(draw_inputs(2)))
    inputs = draw_inputs()
    assert_matches_numpy(module.forward(inputs), module, inputs, 1e-11)
    assert_gradients_match_differences(module, inputs)


def test_export_of_every_function(tmp_path):
    module = Expression(f"[{', '.join(EXPRESSIONS)}]")
    inputs = [array.astype(np.float32) for array in draw_inputs()]
    with portable():
        nn.exportONNX(module, tmp_path / "model.onnx", inputs, dynamicBatch=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    feeds = {value.name: x for value, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_matches_numpy(session.run(None, feeds), module, inputs, 1e-5)


# Each is smooth and moderate, and its result broadcasts to (2, 3, 4).
UNARY_TEMPLATES = [
    "np.tanh({})",
    "np.sin({})",
    "np.exp(-({}) ** 2)",
    "np.log1p(np.square({}))",
    "np.sqrt(1 + ({}) ** 2)",
    "np.mean({}, -1, keepdims=True)",
    "({})[..., ::-1]",
    "np.cumsum({}, -1)",
    "(({}) + y) @ np.outer(y, y)",
    "(({}) * x)[:, [2, 0, 0]]",
    "(({}) * x).T.reshape(2, 3, 4)",
]
BINARY_TEMPLATES = [
    "({}) + ({})",
    "({}) - ({})",
    "({}) * ({})",
    "({}) / (2 + np.cos({}))",
    "np.logaddexp({}, {})",
    "np.where(x > 0, {}, {})",
]


def combine_expressions(operands):
    unary = st.builds(str.format, st.sampled_from(UNARY_TEMPLATES), operands)
    return unary | st.builds(str.format, st.sampled_from(BINARY_TEMPLATES), operands, operands)


@given(st.recursive(st.sampled_from(["x", "y", "x[0]"]), combine_expressions, max_leaves=8))
def test_random_expression_matches_numpy_and_finite_differences(source):
    # The subexpression is used twice, as an output and as an operand.
    module = Expression(f"(lambda z: [z, np.sin(z) * z])({source})").double()
    inputs = draw_inputs()
    with portable():
        assert_matches_numpy(module.forward(inputs), module, inputs, 1e-12)
        assert_gradients_match_differences(module, inputs)

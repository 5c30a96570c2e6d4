"""The distributions of the fillers."""

import pytest
from prototxt_writer import format_layer


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ("value: 3", 3, 0),
        ('type: "uniform" min: 1 max: 4', 2.5, 3 / 12**0.5),
        ('type: "gaussian" mean: 1 std: 2', 1, 2),
        ('type: "gaussian" sparse: 100', 0, 0.5),
        ('type: "xavier"', 0, 0.1),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 0.05),
        ('type: "msra" variance_norm: AVERAGE', 0, (2 / 250) ** 0.5),
        ('type: "positive_unitball"', 0.01, 0.02 / 12**0.5),
    ],
)
def test_filler_mean_and_deviation(load_text, filler, mean, deviation):
    text = format_layer(
        "InnerProduct", f"inner_product_param {{ num_output: 400 weight_filler {{ {filler} }} }}"
    )
    weight = load_text(text, {"x": (1, 100)}).params["y"][0]
    assert weight.mean() == pytest.approx(mean, abs=0.02 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.03)

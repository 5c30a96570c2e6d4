"""The detection layers' kernels against the same layers on the CPU."""

import numpy as np
import pytest
from torch7_cases import assert_close

from nnmod.layers.vision.boxes import suppress_non_maxima
from nnmod.layers.vision.detection import DetectionOutput, Proposal
from nnmod.layers.vision.roi_pooling import PositionSensitiveROIPooling, ROIPooling
from optim.runtime import on_gpu, portable
from tests.cuda.comparison import both_floats, check_with_many_seeds, upload_with_random_strides


@pytest.mark.parametrize(
    "layer",
    [ROIPooling(3, 2), ROIPooling(2, 3, average=True), PositionSensitiveROIPooling(2, 0.75)],
    ids=["max", "mean", "position_sensitive"],
)
def test_region_pooling_matches_cpu(cupy, layer):
    cpu_layer = layer.clone().double()
    gpu_layer = cpu_layer.clone().cuda()

    def check_case(random):
        images = random.integers(-3, 3, (2, 8, 6, 7)).astype(float)  # with ties
        regions = random.uniform(-3, 10, (random.integers(4), 5))  # also inverted and outside
        regions[:, 0] = random.integers(2, size=len(regions))
        with portable():
            output = cpu_layer.forward([images, regions])
            gradient = random.normal(size=output.shape)
            expected = [output, cpu_layer.backward([images, regions], gradient)]
        input = [upload_with_random_strides(cupy, images, random), regions]
        assert_close(
            [gpu_layer.forward(input), gpu_layer.backward(input, gradient)], expected, 1e-12
        )

    check_with_many_seeds(check_case, 15)


@both_floats
def test_suppression_matches_cpu(cupy, dtype):
    def check_case(random):
        corners = random.integers(0, 30, (random.choice([40, 300]), 2))
        boxes = np.hstack([corners, corners + random.integers(-1, 15, corners.shape)]).astype(dtype)
        boxes[random.integers(len(boxes), size=2), 2] = np.nan, np.inf
        max_count = [None, 0, 20][random.integers(3)]
        options = random.uniform(0.1, 0.9), random.integers(2), max_count, random.choice([1, 0.95])
        actual = suppress_non_maxima(boxes, *options, device=0)
        np.testing.assert_array_equal(actual, suppress_non_maxima(boxes, *options))

    check_with_many_seeds(check_case, 15)


def test_box_layers_match_cpu(cupy):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 0.7, (50, 2))
    priors = np.stack([np.hstack([corners, corners + 0.3]), np.full((50, 4), 0.1)])
    detector_input = [*random.random((2, 2, 200)), priors.reshape(1, 2, -1)]
    proposal_input = [
        random.random((1, 4, 5, 6)),
        random.random((1, 8, 5, 6)),
        np.array([[80, 96, 1]]),
    ]
    for layer, input in [
        (DetectionOutput(4, keepTopK=30), detector_input),
        (Proposal([(32, 32), (48, 24)], minSize=4), proposal_input),
    ]:
        expected = layer.forward(input)
        actual = layer.cuda().forward(input)
        assert on_gpu(actual) and expected.size
        assert_close(actual, expected, 1e-6)

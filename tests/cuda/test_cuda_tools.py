import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn
from optim.runtime import on_gpu, portable


def build_network():
    nn.manualSeed(0)
    features = nn.SpatialConvolution(1, 2, 2, 2), nn.SpatialBatchNormalization(2), nn.PReLU()
    return nn.Sequential(*features, nn.View(8), nn.Linear(8, 3))


IMAGES = np.random.default_rng(0).normal(size=(3, 1, 3, 3))
LABELS = np.array([2, 0, 1])


@pytest.mark.parametrize("create_last_layer", [nn.Tanh, lambda: nn.CMul(3)])
def test_per_sample_gradients_match_cpu(cupy, create_last_layer):
    model = build_network().add(create_last_layer())
    arguments = nn.CrossEntropyCriterion(), IMAGES, LABELS
    expected = nn.perSampleGradients(model, *arguments)
    actual = nn.perSampleGradients(model.cuda(), *arguments)
    assert on_gpu(actual)
    assert_close(actual, expected, 1e-4)


def test_initializer_matches_cpu_and_profile_lists_layers(cupy):
    expected = nn.init.orthogonal(build_network()).getParameters()[0]
    model = nn.init.orthogonal(build_network().cuda())
    assert_close(model.getParameters()[0], expected, 0)
    assert len(nn.profile(model, IMAGES, 1).rows) == 6


def test_session_with_folded_normalization_matches_cpu(cupy):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNormalization(3), nn.ReLU())
    input = np.random.default_rng(0).normal(size=(5, 4))
    model.forward(input)  # moves the running statistics
    session = nn.InferenceSession(model.clone().cuda())
    for scale in (1, 2, 3):
        assert_close(session.forward(scale * input), model.evaluate().forward(scale * input), 1e-5)


@pytest.mark.parametrize("product", ["hessianProduct", "gaussNewtonProduct"])
def test_curvature_product_matches_cpu(cupy, product):
    cpu_model = build_network().add(nn.LayerNorm(3)).double()

    def compute_products(model):
        feval = nn.closure(model, nn.CrossEntropyCriterion(), IMAGES, LABELS)
        x = model.getParameters()[0]
        vectors = np.random.default_rng(0).normal(size=(3, x.size))
        return [getattr(feval, product)(x, vector) for vector in vectors]

    actual = compute_products(cpu_model.clone().cuda())
    with portable():
        assert_close(actual, compute_products(cpu_model), 1e-9)


def test_predict_matches_cpu(cupy):
    model = build_network()
    actual = nn.train.predict(model.clone().cuda(), IMAGES, batchSize=2)
    with portable():
        assert_close(actual, model.evaluate().forward(IMAGES), 1e-5)

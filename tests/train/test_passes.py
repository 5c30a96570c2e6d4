"""Training on iterables of batches."""

import itertools

import numpy as np
import pytest

import nnmod as nn
from nnmod.train import Model, predict

CRITERION = nn.ClassNLLCriterion()


class Loader:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return nn.data.batches(self.samples, 10)


@pytest.mark.parametrize(
    ("create_source", "options"),
    [
        (Loader, {"prefetch": True}),
        (lambda samples: list(Loader(samples)), {"numSubBatches": 2}),
        (lambda samples: Loader(samples).__iter__, {}),
        (lambda samples: itertools.cycle(Loader(samples)), {"epochSize": 23, "prefetch": True}),
        (lambda samples: iter(Loader(samples)), {"numEpochs": 1}),
    ],
)
def test_stream_equals_unshuffled_dataset(fit, build_network, samples, create_source, options):
    reference = build_network()
    model = build_network()
    expected = fit(reference, CRITERION, samples, samples, shuffle=False, **options)
    source = create_source(samples)
    actual = fit(model, CRITERION, source, Loader(samples), batchSize=None, **options)
    assert (model.getParameters()[0] == reference.getParameters()[0]).all()
    for phase in ("train", "val"):
        assert actual[phase][-1] | {"time": 0} == expected[phase][-1] | {"time": 0}


def test_stream_resumes_exactly(fit, build_network, samples, tmp_path, capsys):
    reference = build_network(nn.Dropout())
    fit(reference, CRITERION, Loader(samples), batchSize=None, verbose=1)
    assert "23.0 samples" in capsys.readouterr().err
    for epoch_count in (1, 3):
        model = build_network(nn.Dropout())
        options = {"batchSize": None, "numEpochs": epoch_count, "expDir": tmp_path}
        fit(model, CRITERION, Loader(samples), **options)
    assert (model.getParameters()[0] == reference.getParameters()[0]).all()


def test_misuse_is_reported(fit, build_network, samples):
    with pytest.raises(ValueError, match="iterator, which one epoch exhausts, but 3 epochs"):
        fit(build_network(), CRITERION, iter(Loader(samples)), batchSize=None)
    with pytest.raises(ValueError, match=r"batch 0 .*SampleDataset"):
        fit(build_network(), CRITERION, list(zip(*samples, strict=True)), batchSize=None)
    with pytest.warns(UserWarning, match="batchSize=10 has no effect"):
        fit(build_network(), CRITERION, Loader(samples))


@pytest.mark.filterwarnings("error")
def test_predict_and_model_take_streams(build_network, samples):
    model = Model(build_network(), CRITERION, verbose=0)
    model.train(Loader(samples))
    assert len(model.batch_loss) == 3
    assert model.evaluate(Loader(samples)) == pytest.approx(model.evaluate(*samples))
    np.testing.assert_allclose(predict(model.net, Loader(samples)), model.predict(samples[0]))

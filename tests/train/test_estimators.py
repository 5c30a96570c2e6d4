"""The scikit-learn estimators."""

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

import nnmod as nn
from nnmod.train.estimators import NetworkClassifier, NetworkRegressor


@pytest.mark.parametrize("estimator_class", [NetworkClassifier, NetworkRegressor])
def test_check_estimator(estimator_class):
    estimator = estimator_class(hiddenSizes=8, numEpochs=6, learningRate=0.03)
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_grid_search_with_model_function_and_string_labels(samples):
    labels = np.array(["a", "b", "c"])[samples[1]]
    estimator = NetworkClassifier(nn.Linear, numEpochs=30, random_state=0)
    search = GridSearchCV(estimator, {"learningRate": [0.0, 0.1]}, cv=2).fit(samples[0], labels)
    assert search.best_params_ == {"learningRate": 0.1}
    assert (search.predict(samples[0]) == labels).mean() > 0.9


def test_module_is_cloned_and_checked(samples):
    model = nn.Sequential(nn.Reshape(4, True), nn.Linear(4, 1))
    before = model.stateDict()
    images = samples[0].reshape(-1, 2, 2)
    estimator = NetworkRegressor(model, numEpochs=1).fit(images, samples[1])
    assert estimator.predict(images).shape == (23,)
    np.testing.assert_equal(model.stateDict(), before)
    with pytest.raises(ValueError, match=r"must have 3 outputs, got shape \(1,\)"):
        NetworkClassifier(model).fit(images, samples[1])

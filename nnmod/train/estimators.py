"""scikit-learn estimators that train a network with `fit`. Importing this imports scikit-learn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from optim.extras import require
from optim.methods.first_order import Schedule
from optim.tables import Table

from ..core.criterion import Criterion
from ..core.module import Module
from ..criterions import CrossEntropyCriterion, MSECriterion
from ..kernels.random import manualSeed, preserve_rng_state
from ..layers import Linear, ReLU, Sequential
from .fitting import fit
from .options import SolverFunction
from .prediction import predict

require("sklearn", extra="sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import Tags, check_random_state  # noqa: E402
from sklearn.utils.extmath import softmax  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["NetworkClassifier", "NetworkRegressor"]

_FIT_PARAMETERS = ("numEpochs", "batchSize", "learningRate", "weightDecay", "solver")
_DEFAULT_HIDDEN_SIZES = (100,)


class _NetworkEstimator(BaseEstimator):
    def __init__(
        self,
        model: Module | Callable[[int, int], Module] | None = None,
        *,
        hiddenSizes: int | Sequence[int] | None = None,
        criterion: Criterion | None = None,
        numEpochs: int = 100,
        batchSize: int = 32,
        learningRate: float | Sequence[float] | Schedule | None = None,
        weightDecay: float = 1e-4,
        solver: str | SolverFunction = "adam",
        fitOptions: Mapping[str, object] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.model = model
        self.hiddenSizes = hiddenSizes
        self.criterion = criterion
        self.numEpochs = numEpochs
        self.batchSize = batchSize
        self.learningRate = learningRate
        self.weightDecay = weightDecay
        self.solver = solver
        self.fitOptions = fitOptions
        self.random_state = random_state

    def _get_input_checks(self) -> Table:
        return {"dtype": (np.float64, np.float32), "allow_nd": self.model is not None}

    def _build_network(self, inputs: np.ndarray, output_size: int) -> Module:
        if self.model is None:
            sizes = _DEFAULT_HIDDEN_SIZES if self.hiddenSizes is None else self.hiddenSizes
            network = Sequential()
            input_size = inputs.shape[1]
            for size in np.ravel(sizes).tolist():
                network.add(Linear(input_size, size)).add(ReLU())
                input_size = size
            network.add(Linear(input_size, output_size))
            return network.double() if inputs.dtype == np.float64 else network
        if self.hiddenSizes is not None:
            raise ValueError(f"hiddenSizes={self.hiddenSizes!r} applies only without a model")
        if isinstance(self.model, Module):
            return self.model.clone()
        result = self.model(inputs.shape[1], output_size) if callable(self.model) else self.model
        if not isinstance(result, Module):
            raise TypeError(
                "model must be a module, or a function of (inputSize, outputSize) that returns "
                f"one; got {type(result).__name__}"
            )
        return result

    def _train_network(
        self, inputs: np.ndarray, targets: np.ndarray, output_size: int, default_loss: Criterion
    ) -> None:
        options: Table = {"verbose": 0, **(self.fitOptions or {})}
        for name in _FIT_PARAMETERS:
            if name in options:
                raise ValueError(f"fitOptions cannot hold {name!r}; it is a parameter of its own")
            options[name] = getattr(self, name)
        if options.get("expDir"):  # a second fit must not continue the run of the first
            options.setdefault("resume", False)
        criterion = default_loss if self.criterion is None else self.criterion.clone()
        with preserve_rng_state():
            manualSeed(int(check_random_state(self.random_state).randint(2**31 - 1)))
            network = self._build_network(inputs, output_size)
            if (shape := np.shape(predict(network, inputs[:1]))[1:]) != (output_size,):
                raise ValueError(f"the model must have {output_size} outputs, got shape {shape}")
            self.stats_ = fit(network, criterion, (inputs, targets), **options)
        self.model_ = network.evaluate()

    def _compute_outputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        inputs = validate_data(self, X, reset=False, **self._get_input_checks())
        return predict(self.model_, inputs)


class NetworkClassifier(ClassifierMixin, _NetworkEstimator):
    """A scikit-learn classifier whose network gives a score for each class.

    `model` is a module, which is cloned with its weights; a function of (inputSize, outputSize)
    that returns one; or None, for a perceptron with ReLU layers of `hiddenSizes`, by default
    (100,). The default `criterion` is the cross-entropy, and `fitOptions` holds further options of
    `fit`. Fitting sets `model_`, `stats_` and `classes_`.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        inputs, labels = validate_data(self, X, y, **self._get_input_checks())
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must have at least 2 classes, got 1 class: {classes[0]!r}")
        self._train_network(inputs, indices, len(classes), CrossEntropyCriterion())
        self.classes_ = classes
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The softmax of the scores, (N, C), in the order of `classes_`."""
        return softmax(self._compute_outputs(X))

    def predict(self, X: ArrayLike) -> Any:
        indices = self._compute_outputs(X).argmax(axis=1)
        return self.classes_[indices]


class NetworkRegressor(RegressorMixin, _NetworkEstimator):
    """A scikit-learn regressor for targets of (N,) or (N, K), by default with the squared error.

    The parameters are those of `NetworkClassifier`. Fitting sets `model_` and `stats_`.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        checks = self._get_input_checks()
        inputs, targets = validate_data(self, X, y, multi_output=True, y_numeric=True, **checks)
        columns = targets.reshape(len(targets), -1)
        self._train_network(inputs, columns, columns.shape[1], MSECriterion())
        self._target_shape = targets.shape[1:]
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self._compute_outputs(X).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

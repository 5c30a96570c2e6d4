"""Every public criterion, with a batch generator. test_every_criterion.py checks each case."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import nnmod as nn
from nnmod.trees import map_arrays


@dataclass(frozen=True)
class Case:
    build: Callable
    input: object  # a sample shape, a function of a generator and a count, or a list of these
    target: object = None
    shares_divisor: bool = False  # class weights or ignored labels: a batch differs by design

    def draw(self, seed, count=3, dtype=np.float64):
        rng = np.random.default_rng(seed)

        def draw_tree(spec):
            if isinstance(spec, list):
                return [draw_tree(item) for item in spec]
            if spec is None:
                return None
            return spec(rng, count) if callable(spec) else rng.normal(size=(count, *spec))

        return map_arrays(lambda x: x.astype(dtype), draw_tree(self.input)), draw_tree(self.target)


def random_labels(class_count, *shape, minimum=0):
    return lambda rng, count: rng.integers(minimum, class_count, (count, *shape))


def random_signs(*shape):
    return lambda rng, count: rng.choice([-1, 1], (count, *shape))


def random_probabilities(*shape):
    return lambda rng, count: rng.uniform(0.1, 0.9, (count, *shape))


def random_distributions(*shape, axis=-1):
    def draw_batch(rng, count):
        values = rng.uniform(0.1, 0.9, (count, *shape))
        return values / values.sum(axis, keepdims=True)

    return draw_batch


def random_label_lists(class_count):
    def draw_batch(rng, count):
        lists = rng.integers(0, class_count, (count, class_count))
        return np.where(np.arange(class_count) == rng.integers(0, 6, (count, 1)), -1, lists)

    return draw_batch


def pad_sequences(spec, padding_value):
    """Sequences of four steps, of which the first one to four are not padding."""

    def draw_batch(rng, count):
        target = spec(rng, count)
        target[np.arange(4) >= rng.integers(1, 5, (count, 1))] = padding_value
        return target

    return draw_batch


class SummedQuartic(nn.Criterion):
    """A user-defined criterion that stores state in forward and has no batchReduction."""

    def updateOutput(self, input, target):
        self.difference = input - target
        return (self.difference**4).sum()

    def updateGradInput(self, input, target):
        return 4 * self.difference**3


def create_mixed_reduction():
    return nn.MultiCriterion().add(nn.MSECriterion(), 0.5).add(nn.AbsCriterion(False), 2)


def create_two_heads():
    return nn.ParallelCriterion().add(nn.CrossEntropyCriterion(), 0.5).add(nn.MSECriterion(False))


def create_mean_and_sum_cases(criterion_class, arguments, *specs):
    """A case that averages and one that sums."""
    return [
        Case(partial(criterion_class, *arguments, sizeAverage=sizeAverage), *specs)
        for sizeAverage in (True, False)
    ]


WEIGHTS = np.array([0.5, 2, 1, 1.5])
PAIR = [(4,), (4,)]

CASES = [
    *create_mean_and_sum_cases(nn.MSECriterion, [], (2, 3), (2, 3)),
    Case(nn.MSECriterion, (1,), ()),
    Case(nn.MSECriterion, (), (1,)),
    *create_mean_and_sum_cases(nn.AbsCriterion, [], (4,), (4,)),
    *create_mean_and_sum_cases(nn.SmoothL1Criterion, [], (4,), (4, 1)),
    Case(nn.L1Cost, (2, 3)),
    *create_mean_and_sum_cases(nn.WeightedMSECriterion, [WEIGHTS], (4,), (4,)),
    Case(lambda: nn.WeightedMSECriterion(WEIGHTS.reshape(2, 2)), (2, 1, 2), (2, 2)),
    *create_mean_and_sum_cases(nn.SpatialAutoCropMSECriterion, [], (2, 2, 3), (2, 5, 4)),
    *create_mean_and_sum_cases(nn.ClassSimplexCriterion, [4], (4,), random_labels(4)),
    Case(lambda: nn.ClassSimplexCriterion(4), (4, 1, 1), random_labels(4, 1)),
    *create_mean_and_sum_cases(
        nn.BCECriterion, [WEIGHTS], random_probabilities(4), random_labels(2, 4)
    ),
    Case(nn.BCECriterion, random_probabilities(1), random_probabilities()),
    *create_mean_and_sum_cases(
        nn.MultiLabelSoftMarginCriterion, [WEIGHTS], (4, 1, 1), random_labels(2, 4)
    ),
    *create_mean_and_sum_cases(nn.DistKLDivCriterion, [], (4,), random_probabilities(4)),
    *create_mean_and_sum_cases(nn.ClassNLLCriterion, [], (4,), random_labels(4)),
    Case(lambda: nn.ClassNLLCriterion(WEIGHTS, False, -1), (4,), random_labels(4, minimum=-1)),
    Case(lambda: nn.ClassNLLCriterion(WEIGHTS), (4,), random_labels(4), shares_divisor=True),
    *create_mean_and_sum_cases(nn.CrossEntropyCriterion, [], (4, 1, 1), random_labels(4, 1, 1, 1)),
    Case(nn.CrossEntropyCriterion, (4, 1), random_labels(4)),
    Case(nn.CrossEntropyCriterion, (1, 4), random_labels(4)),
    Case(lambda: nn.CrossEntropyCriterion(labelSmoothing=0.1), (4, 4), random_labels(4, 4)),
    Case(nn.CrossEntropyCriterion, (4, 2, 3), random_labels(4, 2, 3)),
    Case(lambda: nn.CrossEntropyCriterion(WEIGHTS, False), (2, 4), random_distributions(2, 4)),
    Case(
        lambda: nn.BCEWithLogitsCriterion(WEIGHTS, posWeight=3), (2, 4), random_probabilities(2, 4)
    ),
    *create_mean_and_sum_cases(
        nn.SpatialClassNLLCriterion, [], (4, 2, 3), random_labels(4, 1, 2, 3)
    ),
    *create_mean_and_sum_cases(nn.MarginCriterion, [0.7], (4,), random_signs(4)),
    Case(nn.MarginCriterion, (1,), random_signs()),
    *create_mean_and_sum_cases(nn.SoftMarginCriterion, [], (4,), random_signs(4)),
    *create_mean_and_sum_cases(nn.HingeEmbeddingCriterion, [0.5], (1,), random_signs()),
    *create_mean_and_sum_cases(nn.MultiMarginCriterion, [2, WEIGHTS, 0.5], (4,), random_labels(4)),
    Case(nn.MultiMarginCriterion, (4, 1, 1), random_labels(4)),
    *create_mean_and_sum_cases(nn.MultiLabelMarginCriterion, [], (5,), random_label_lists(5)),
    Case(nn.MultiLabelMarginCriterion, (50, 1, 1), random_label_lists(50)),
    *create_mean_and_sum_cases(nn.MarginRankingCriterion, [0.3], [(), (1,)], random_signs()),
    Case(nn.MarginRankingCriterion, [(2,), (2,)], random_signs(2)),
    *create_mean_and_sum_cases(nn.DistanceRatioCriterion, [], [(1,), (1,)]),
    Case(nn.DistanceRatioCriterion, [(2, 4), (2, 4)]),
    *create_mean_and_sum_cases(nn.CosineEmbeddingCriterion, [-0.2], PAIR, random_signs()),
    Case(nn.CosineEmbeddingCriterion, [(4, 1, 1), (4,)], random_signs(1)),
    *create_mean_and_sum_cases(nn.L1HingeEmbeddingCriterion, [5], PAIR, random_signs()),
    Case(lambda: nn.L1HingeEmbeddingCriterion(7), [(3, 2), (3, 2)], random_signs(1)),
    Case(create_mixed_reduction, (4,), (4,)),
    Case(
        lambda: create_mixed_reduction().add(SummedQuartic(), 0.1).add(create_mixed_reduction()),
        (4,),
        (4,),
    ),
    Case(create_two_heads, [(4,), (2,)], [random_labels(4), (2,)]),
    Case(
        lambda: nn.ParallelCriterion(True).add(create_mixed_reduction()).add(nn.L1Cost()),
        PAIR,
        (4,),
    ),
    Case(
        lambda: nn.ModuleCriterion(create_mixed_reduction(), nn.Linear(4, 2), nn.Tanh()), (4,), (2,)
    ),
    Case(
        lambda: nn.ModuleCriterion(nn.ClassNLLCriterion(), nn.LogSoftMax()), (4,), random_labels(4)
    ),
    *create_mean_and_sum_cases(
        nn.SequencerCriterion, [nn.CrossEntropyCriterion()], (4, 3), random_labels(3, 4)
    ),
    Case(lambda: nn.SequencerCriterion(nn.MSECriterion(False), True), (4, 1), (4,)),
    Case(lambda: nn.SequencerCriterion(nn.MSECriterion()), (4,), (4, 1)),
    Case(lambda: nn.SequencerCriterion(nn.MSECriterion()).setNumInputDims(3), (4, 2, 3), (4, 2, 3)),
    Case(lambda: nn.SequencerCriterion(SummedQuartic()), (4, 2), (4, 2)),
    Case(
        lambda: nn.SequencerCriterion(create_two_heads()),
        [(2, 4), (2, 3)],
        [random_labels(4, 2), (2, 3)],
    ),
    Case(
        lambda: nn.SequencerCriterion(nn.ClassNLLCriterion(), True, -1),
        (4, 3),
        pad_sequences(random_labels(3, 4), -1),
    ),
    Case(
        lambda: nn.SequencerCriterion(create_mixed_reduction(), False, np.nan),
        (4, 2),
        pad_sequences(random_probabilities(4, 2), np.nan),
    ),
    Case(
        lambda: nn.SequencerCriterion(nn.ClassNLLCriterion(WEIGHTS)),
        (2, 4),
        random_labels(4, 2),
        True,
    ),
]

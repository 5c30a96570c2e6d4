"""Mapping a solver's type and learning rate policy to a method of `optim` and its config."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optim
from optim import schedules

from .prototxt import Definition, locate_errors
from .schema import Message, get_enum_name


class UpdateRule(NamedTuple):
    method: Callable[..., Any]
    config: dict[str, object]
    history_keys: tuple[str, ...]  # the state's vectors, in the order of a .solverstate
    counter_key: str = "evalCounter"


def create_update_rule(solver: Definition) -> UpdateRule:
    """The rule for the solver's type. Its config lacks the learning rate and the weight decay."""
    options = solver.message
    rules = _create_update_rules(options)
    name = options.type
    if options.HasField("solver_type"):
        if options.HasField("type"):
            raise ValueError(
                f"{solver.get_location('type')}: set type or the legacy solver_type, not both"
            )
        name = next(key for key in rules if key.upper() == get_enum_name(options, "solver_type"))
    rule = _select_choice(solver, "type", name, rules)
    if options.momentum and name in ("AdaGrad", "RMSProp"):
        raise ValueError(
            f"{solver.get_location('momentum')}: {name} has no momentum, got {options.momentum:g}"
        )
    rule.config["l1Decay"] = _select_choice(
        solver, "regularization_type", options.regularization_type, {"L1": True, "L2": False}
    )
    return rule


def create_schedule(solver: Definition) -> Callable[[int], float]:
    """The learning rate as a function of the iteration."""
    options = solver.message
    rate = options.base_lr
    gamma = options.gamma
    factories = {
        "fixed": lambda: schedules.constant(rate),
        "step": lambda: schedules.step(rate, options.stepsize, gamma),
        "multistep": lambda: schedules.multistep(rate, options.stepvalue, gamma),
        "exp": lambda: schedules.exponential(rate, gamma),
        "inv": lambda: schedules.inverse(rate, gamma, options.power),
        "poly": lambda: schedules.polynomial(rate, options.max_iter, options.power),
        "sigmoid": lambda: schedules.sigmoid(rate, options.stepsize, gamma),
    }
    factory = _select_choice(solver, "lr_policy", options.lr_policy, factories)
    with locate_errors(solver.get_location("lr_policy")):
        return factory()


def count_rate_decays(options: Message, iteration: int) -> int:
    """The number of rate decays up to `iteration`: the `current_step` of a .solverstate."""
    if options.lr_policy == "step":
        return max(iteration, 0) // options.stepsize
    if options.lr_policy == "multistep":
        return bisect.bisect_right(sorted(options.stepvalue), iteration)
    return 0


def _create_update_rules(options: Message) -> dict[str, UpdateRule]:
    momentum = options.momentum
    delta = options.delta
    sgd_config = {"momentum": momentum, "dampening": 0, "rateInMomentum": True}
    adam_config = {"beta1": momentum, "beta2": options.momentum2, "epsilon": delta}
    rmsprop_config = {"alpha": options.rms_decay, "epsilon": delta}
    adadelta_config = {"rho": momentum, "eps": delta}
    return {
        "SGD": UpdateRule(optim.sgd, sgd_config, ("dfdx",)),
        "Nesterov": UpdateRule(optim.sgd, {**sgd_config, "nesterov": momentum > 0}, ("dfdx",)),
        "AdaGrad": UpdateRule(optim.adagrad, {"epsilon": delta}, ("paramVariance",)),
        "RMSProp": UpdateRule(optim.rmsprop, rmsprop_config, ("m",)),
        "AdaDelta": UpdateRule(optim.adadelta, adadelta_config, ("paramVariance", "accDelta")),
        "Adam": UpdateRule(optim.adam, adam_config, ("m", "v"), counter_key="t"),
    }


def _select_choice[Choice](
    solver: Definition, field: str, value: str, choices: Mapping[str, Choice]
) -> Choice:
    if value not in choices:
        raise ValueError(
            f"{solver.get_location(field)}: {field} is {value!r}; choose from {', '.join(choices)}"
        )
    return choices[value]

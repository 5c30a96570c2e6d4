"""Optimizers that know only a closure: `optim.method(feval, x, config=None, state=None)`.

`feval(x)` returns the loss and its gradient. A method updates x, a NumPy or CuPy array, in place.
"""

from typing import TYPE_CHECKING

from . import schedules
from .checkgrad import checkgrad
from .clipping import clipped
from .confusion import ConfusionMatrix
from .least_squares import leastSquares
from .logger import Logger
from .methods.adadelta import adadelta
from .methods.adagrad import adagrad
from .methods.adam import adam, adamw
from .methods.adamax import adamax
from .methods.asgd import asgd
from .methods.cg import cg
from .methods.cmaes import cmaes
from .methods.de import de
from .methods.fista import FistaLS
from .methods.lbfgs import lbfgs
from .methods.levenberg_marquardt import levenbergMarquardt
from .methods.lion import lion
from .methods.lswolfe import lswolfe
from .methods.minimize import scipy
from .methods.muon import muon
from .methods.nag import nag
from .methods.newton_cg import newtonCG
from .methods.rmsprop import rmsprop
from .methods.rprop import rprop
from .methods.sgd import sgd
from .problem import Feval
from .spelling import create_attribute_error

__all__ = [
    "ConfusionMatrix",
    "Feval",
    "FistaLS",
    "Logger",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "cg",
    "checkgrad",
    "clipped",
    "cmaes",
    "de",
    "lbfgs",
    "leastSquares",
    "levenbergMarquardt",
    "lion",
    "lswolfe",
    "muon",
    "nag",
    "newtonCG",
    "rmsprop",
    "rprop",
    "schedules",
    "scipy",
    "sgd",
]

if not TYPE_CHECKING:  # a type checker would accept every attribute of a module with __getattr__

    def __getattr__(name: str) -> object:
        raise create_attribute_error(name, __all__)

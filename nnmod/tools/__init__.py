"""Functions that inspect or modify an entire model."""

from . import gauss_newton as gauss_newton
from . import init as init
from .multipliers import *
from .per_sample import *
from .profiling import *
from .stochastic_gradient import *
from .summary import *

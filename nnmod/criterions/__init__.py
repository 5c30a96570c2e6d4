"""Loss functions, with one family per module."""

from .composite import *
from .cross_entropy import *
from .likelihood import *
from .margins import *
from .module_criterion import *
from .multiclass_margins import *
from .pairs import *
from .probability import *
from .regression import *
from .sequences import *

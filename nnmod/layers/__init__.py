"""The built-in modules, one family to a package."""

from . import axis_rules as axis_rules
from .activation import *
from .attention import *
from .containers import *
from .convolution import *
from .linear import *
from .normalization import *
from .pooling import *
from .recurrent import *
from .shape import *
from .table import *
from .vision import *

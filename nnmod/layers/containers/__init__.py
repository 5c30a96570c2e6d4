"""Modules that connect other modules."""

from .branches import *
from .debugging import *
from .decorators import *
from .graph import *
from .placement import *
from .sequential import *

"""Layers whose input or output is a table."""

from .arithmetic import *
from .products import *
from .structure import *

"""Recurrent layers."""

from .bidirectional import *
from .standard import *

"""Normalization of activations and of weights."""

from .batch import *
from .contrast import *
from .features import *
from .groups import *
from .layer import *
from .response import *
from .weight import *

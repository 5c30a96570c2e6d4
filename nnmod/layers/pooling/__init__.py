"""Pooling and unpooling."""

from .adaptive import *
from .fractional import *
from .lp import *
from .standard import *
from .subsampling import *
from .temporal import *
from .unpooling import *
from .volumetric import *

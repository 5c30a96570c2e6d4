"""Layers that select, rearrange, pad or reduce elements."""

from .constant import *
from .indexing import *
from .padding import *
from .rearranging import *
from .reductions import *
from .reshaping import *
from .slicing import *

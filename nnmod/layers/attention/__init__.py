"""Attention, positional embeddings and transformer blocks."""

from .block import *
from .multi_head import *
from .positions import *

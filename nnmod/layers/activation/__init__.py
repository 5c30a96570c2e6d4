"""Pointwise functions, softmax, noise, and layers that modify only the gradient."""

from .arithmetic import *
from .dropout import *
from .functions import *
from .gelu import *
from .gradient_shaping import *
from .rectifiers import *
from .softmax import *

"""Convolutions over one to three spatial axes."""

from .depthwise import *
from .dilated import *
from .local import *
from .sparse import *
from .standard import *
from .temporal import *
from .transposed import *
from .volumetric import *

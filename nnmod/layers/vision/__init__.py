"""Resampling of images and regions."""

from .transformer import *
from .upsampling import *

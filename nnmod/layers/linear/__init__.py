"""Fully connected layers, embeddings and learned scales."""

from .bilinear import *
from .dense import *
from .distance import *
from .kmeans import *
from .lookup import *
from .maxout import *
from .partial import *
from .scaling import *
from .sparse import *

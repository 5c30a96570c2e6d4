"""Caffe's layer types, one file per family.

Each file registers builder functions with `registry.register`, and defines the modules that Torch7
lacks. To add a layer type:

1. Add the fields of its parameter message to `fields.py`.
2. Register a builder in the file of its family, or in a new file that is imported here.
3. For a new module class, add an entry to `serialization.py` and a converter to
   `onnx_converters.py`.
"""

from . import activation as activation
from . import arithmetic as arithmetic
from . import convolution as convolution
from . import dense as dense
from . import detection as detection
from . import fork_normalization as fork_normalization
from . import loss_builders as loss_builders
from . import normalization as normalization
from . import pooling as pooling
from . import recurrent as recurrent
from . import resizing as resizing
from . import selection as selection
from . import shape as shape

"""nnmod's own file format, which docs/files.md describes."""

import os

from optim.files import PathLike
from optim.validation import prefix_error

from ..errors import create_load_error
from . import schemas  # noqa: F401 (registers the schemas)
from .blocks import pack_arrays, unpack_arrays
from .decoding import decode_description
from .encoding import Encoder
from .file import Description, Reader, write_file

# What h5py raises for a damaged file, and what a malformed description causes.
_DAMAGE_ERRORS = ArithmeticError, AttributeError, LookupError, OSError, RuntimeError, TypeError


def save(path: PathLike, obj: object) -> None:
    """Write modules, criterions, arrays, numbers, strings, None, and containers of them.

    `nn.load` restores them on the CPU, with their dtype, mode and shared memory. Outputs and the
    modules' gradients are omitted. The write is atomic, and `obj` is not changed. A value that
    cannot be saved raises TypeError with its location in `obj`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"nn.save(path, obj) takes the path first, got {type(path).__name__}")
    encoder = Encoder()
    try:
        value = encoder.encode_value(obj, "obj")
    except (TypeError, ValueError) as error:
        prefix_error(error, f"cannot save {path}: ")
        raise
    blocks, views, vectors = pack_arrays(encoder.arrays, encoder.stored_array_ids)
    description = Description(
        blocks=blocks, arrays=views, components=encoder.components, value=value
    )
    write_file(path, description, vectors)


def read_native(path: PathLike) -> object:
    try:
        with open(path, "rb") as stream:
            reader = Reader(stream)
            description = reader.read_description()
            # The flat vectors' storages must live until the components hold their arrays.
            arrays, _storages = unpack_arrays(description["blocks"], description["arrays"], reader)
        return decode_description(description, arrays)
    except ValueError as error:
        raise create_load_error(path, error) from None
    except _DAMAGE_ERRORS as error:
        cause = f"the HDF5 file is truncated or damaged ({error}); copy or save it again"
        raise create_load_error(path, cause) from None

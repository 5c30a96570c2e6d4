import pytest
from torch7_writer import serialize

import nnmod as nn


@pytest.fixture
def load(tmp_path):
    """Loads the bytes of a Torch7 file, or a value through the tests' writer."""

    def load_value(value, **options):
        path = tmp_path / "model.net"
        path.write_bytes(value if isinstance(value, bytes) else serialize(value, **options))
        return nn.load(path)

    return load_value

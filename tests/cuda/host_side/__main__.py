"""`python -m tests.cuda.host_side [pytest options]` runs `cases.py` on the null driver."""

import os
import sys
from pathlib import Path

import pytest

from . import null_driver

null_driver.install()
status = pytest.main([str(Path(__file__).with_name("cases.py")), *sys.argv[1:]])
sys.stdout.flush()
os._exit(status)  # CuPy would call the driver's Python functions during interpreter shutdown

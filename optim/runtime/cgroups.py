"""Reading the CPU quota that Linux control groups impose, as with `docker run --cpus`."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_DIRECTORY = Path("/sys/fs/cgroup")


def _read_fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _list_group_directories() -> Iterator[Path]:
    """The directories of this process's CPU control groups and of their ancestors.

    A container usually has its own group mounted as the root, so some of them do not exist.
    """
    yield from (MOUNT_DIRECTORY, MOUNT_DIRECTORY / "cpu")
    try:
        lines = MEMBERSHIP_FILE.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group_name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # version 2 lists no controllers
            group = PurePosixPath(group_name.lstrip("/"))
            yield from (MOUNT_DIRECTORY / controllers / path for path in (group, *group.parents))


def read_cpu_quota() -> int | None:
    """The smallest quota that applies to this process, rounded up to cores; None if unlimited."""
    quotas = []
    for directory in _list_group_directories():
        fields = _read_fields(directory / "cpu.max") or [
            *_read_fields(directory / "cpu.cfs_quota_us"),
            *_read_fields(directory / "cpu.cfs_period_us"),
        ]
        # An unlimited quota is "max" in version 2 and "-1" in version 1.
        if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
            quota, period = map(int, fields)
            quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)

"""The directory of a run: its lock, its checkpoints, and finding the one to resume from."""

import itertools
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NotRequired, TypedDict

from optim.tables import Table

from ..core.module import Module
from ..formats import load, save
from .statistics import Statistics

STATISTICS_FILE = "net-train.csv"
CURVES_FILE = "net-train.pdf"
DIAGNOSTICS_FILE = "net-diagnostics.pdf"
RESTART_ADVICE = "Choose another expDir, or pass resume=False to move the old run to a subdirectory"

_LOCK_FILE = ".nnmod-run.lock"
_CHECKPOINT_PATTERN = re.compile(r"net-epoch-([1-9][0-9]*)\.h5")
_PARTIAL_FILE_PATTERN = re.compile(
    r"\.net-(epoch-[0-9]+|train|diagnostics)\.[0-9a-f]{8}\.part\.\w+(\.lock)?"
)
_WRITE_TEST_PREFIX = ".nnmod-trial-"


class RunState(TypedDict):
    """A checkpoint without its model. `resuming.py` defines the keys of `run`."""

    state: Table  # the solver's
    stats: Statistics
    run: Table


class Checkpoint(RunState):
    """The contents of net-epoch-N.h5."""

    net: Module
    averagedNet: NotRequired[Module]  # with emaDecay


def check_writable(directory: Path, contents: object) -> None:
    """Raise now, and not after hours of training, if `contents` cannot be saved in `directory`."""
    try:
        temporary = tempfile.TemporaryDirectory(prefix=_WRITE_TEST_PREFIX, dir=directory)
    except OSError as error:
        raise type(error)(f"cannot write to the directory {directory}: {error.strerror}") from error
    with temporary as temporary_path:
        save(Path(temporary_path, "net.h5"), contents)


class CheckpointDirectory:
    """An expDir."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def get_checkpoint_path(self, epoch: int) -> Path:
        return self.path / f"net-epoch-{epoch}.h5"

    def list_epochs(self) -> list[int]:
        """The epochs that have a checkpoint, in ascending order."""
        names = (entry.name for entry in self.path.iterdir()) if self.path.is_dir() else ()
        return sorted(int(match[1]) for match in map(_CHECKPOINT_PATTERN.fullmatch, names) if match)

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Create the directory, and exclude other runs until the block or the process ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / _LOCK_FILE, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise RuntimeError(
                f"fit: the expDir {self.path} is locked by another run that is still in progress; "
                "wait for it to end, or choose another expDir"
            ) from None
        except OSError as error:
            raise type(error)(f"fit: cannot write to the expDir {self.path}: {error}") from error
        try:
            yield
        finally:
            # Before the release, or this could delete the next run's lock. Windows does not allow
            # it, but there filelock deletes the file.
            with suppress(OSError):
                (self.path / _LOCK_FILE).unlink()
            lock.release()

    def prepare_run(self, model: Module, resume: bool) -> None:
        """Remove what a killed run left, and verify that a checkpoint of `model` can be written."""
        for entry in self.path.iterdir():
            if _PARTIAL_FILE_PATTERN.fullmatch(entry.name):
                entry.unlink()
            elif entry.name.startswith(_WRITE_TEST_PREFIX):
                shutil.rmtree(entry)
        check_writable(self.path, model)
        if not resume and self.list_epochs():
            self._archive_previous_run()

    def _archive_previous_run(self) -> None:
        """Move its files to a subdirectory, so that they are not mistaken for the new run's."""
        candidates = (self.path / f"previous-{number}" for number in itertools.count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir()
        reports = (self.path / name for name in (STATISTICS_FILE, CURVES_FILE, DIAGNOSTICS_FILE))
        checkpoints = map(self.get_checkpoint_path, self.list_epochs())
        for path in filter(Path.exists, [*reports, *checkpoints]):
            path.rename(archive / path.name)

    def read_latest(self, structure: str) -> Checkpoint | None:
        """The latest complete checkpoint, whose model must have this `structure`."""
        import h5py

        epochs = self.list_epochs()
        for epoch in reversed(epochs):
            path = self.get_checkpoint_path(epoch)
            try:
                h5py.File(path, "r").close()
            except OSError as error:
                # Only corruption has no errno. A locked or unreadable file may be intact.
                if error.errno is None and epoch != epochs[0]:
                    warnings.warn(f"{path} is damaged, so it is skipped: {error}", stacklevel=1)
                    continue
            return self.read_checkpoint(epoch, structure)
        return None

    def read_checkpoint(self, epoch: int, structure: str) -> Checkpoint:
        path = self.get_checkpoint_path(epoch)
        try:
            contents = load(path)
        except ValueError as error:
            raise ValueError(f"fit: cannot resume: {error}. {RESTART_ADVICE}") from error
        if not (isinstance(contents, dict) and contents.keys() >= Checkpoint.__required_keys__):
            raise ValueError(
                f"fit: {path} is not a checkpoint, which also holds the solver's state and the "
                "statistics. To start from its weights, pass the model that nn.load returns. "
                f"{RESTART_ADVICE}"
            )
        saved_structures = contents["run"]["structures"]
        if structure not in saved_structures:
            saved, current = _find_differing_lines(saved_structures[0], structure)
            raise ValueError(
                f"fit: {path} is of another model, with {saved!r:.200} "
                f"where this one has {current!r:.200}. {RESTART_ADVICE}"
            )
        checkpoint = Checkpoint(
            net=contents["net"],
            state=contents["state"],
            stats=contents["stats"],
            run=contents["run"],
        )
        if "averagedNet" in contents:
            checkpoint["averagedNet"] = contents["averagedNet"]
        return checkpoint


def _find_differing_lines(first: str, second: str) -> tuple[str, str]:
    """The first lines that differ, other than a Sequential's diagram."""
    pairs = itertools.zip_longest(first.splitlines(), second.splitlines(), fillvalue="")
    return next((a.strip(), b.strip()) for a, b in pairs if a != b and "[input ->" not in a)

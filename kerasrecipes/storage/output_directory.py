"""Select and lock the output directory of a run, search or benchmark, without overwriting earlier results."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from kerasrecipes.errors import InputError
from kerasrecipes.system.atomic_io import PARTIAL_PREFIX, PathLike, is_locked

RUNS_DIRECTORY = Path("runs")
WORK_DIRECTORY = ".work"  # the state that an interrupted command resumes from
SPEC_FILE = f"{WORK_DIRECTORY}/identity.json"
LOCK_FILE = ".lock"
TENSORBOARD_DIRECTORY = "tensorboard"

# Lists how a directory's stored job differs from the requested one. Returns None if it stores no job of that kind.
DiffFunction = Callable[[Path], list[str] | None]


@contextmanager
def lock_output_directory(out: PathLike | None, name: str, diff: DiffFunction) -> Iterator[Path]:
    """Lock `out`. It defaults to whichever of runs/NAME, runs/NAME-2, … has the same job, or the first unused one."""
    directory = Path(out) if out is not None else _select_default_directory(name, diff)
    is_new = not directory.exists()
    _validate_contents(directory, diff)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / LOCK_FILE, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is working in {directory}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Can't write to {directory}: {error.strerror}. Choose another --out.") from None
    try:
        _validate_contents(directory, diff)
        pattern = f"{PARTIAL_PREFIX}*"
        for partial_path in [*directory.glob(pattern), *(directory / WORK_DIRECTORY).glob(pattern)]:
            if partial_path.is_file():  # a directory is an export in progress
                partial_path.unlink()
        yield directory
    except (KeyboardInterrupt, OSError) as error:
        error.add_note(f"Give the same command again to resume the work in {directory}.")
        raise
    finally:
        if is_new and _is_unused(directory):
            shutil.rmtree(directory, ignore_errors=True)
        with suppress(OSError):
            (directory / LOCK_FILE).unlink()
        lock.release()


def _is_unused(directory: Path) -> bool:
    """Return whether it holds nothing of value, as is the case until a job's first checkpoint."""
    if not directory.is_dir():
        return not directory.exists()
    entries = (*directory.iterdir(), *directory.glob(f"{WORK_DIRECTORY}/*"))
    disposable_paths = [directory / name for name in (LOCK_FILE, WORK_DIRECTORY, SPEC_FILE, ".DS_Store")]
    return all(entry in disposable_paths or entry.name.startswith(PARTIAL_PREFIX) for entry in entries)


def list_run_directories(name: str) -> list[Path]:
    siblings = sorted(RUNS_DIRECTORY.iterdir()) if RUNS_DIRECTORY.is_dir() else []
    return [path for path in siblings if name in (path.name, path.name.rpartition("-")[0])]


def _select_default_directory(name: str, diff: DiffFunction) -> Path:
    for directory in list_run_directories(name):
        with suppress(InputError):
            if diff(directory) == []:
                return directory
    candidates = (RUNS_DIRECTORY / (name if suffix == 1 else f"{name}-{suffix}") for suffix in itertools.count(1))
    return next(path for path in filter(_is_unused, candidates) if not path.exists() or not is_locked(path / LOCK_FILE))


def _validate_contents(directory: Path, diff: DiffFunction) -> None:
    if _is_unused(directory):
        return
    differences = diff(directory) if directory.is_dir() else None
    if differences is None:
        raise InputError(f"{directory} already holds something else. Choose a new or empty directory with --out.")
    if differences:
        details = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(
            f"{directory} holds work with other settings or data:{details}\nChoose another --out, or delete it."
        )

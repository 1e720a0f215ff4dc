"""Writing files so that each appears whole or not at all."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ggml_nd.errors import GgmlNdError


def output_path(text: str) -> Path:
    """From the text, since a Path forgets the slash that ends `new/`."""
    if os.path.basename(text) in ("", ".", "..") or os.path.isdir(text):
        raise GgmlNdError(f"{text!r} names a folder, and the output must be a file")
    return Path(text)


def real_path(path: str | os.PathLike[str]) -> Path:
    """Unlike Path.resolve, it leaves a loop of links for the next system call to report."""
    return Path(os.path.realpath(path))


def _open_unnamed(folder: Path) -> int | None:
    """A file that even a kill leaves no trace of. Only Linux has them, and not on every file system."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666) if Path("/proc/self/fd").is_dir() else None
    except (AttributeError, OSError):
        return None


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


class _Draft:
    """The new contents of a file, out of sight until they are published."""

    def __init__(self, path: Path, cleanup: ExitStack, makes_folders: bool = False) -> None:
        self.target = real_path(path)
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(self.target.stat().st_mode):
                raise OSError(0, "it is not a regular file")
        home = next(folder for folder in self.target.parents if folder.exists() or not makes_folders)
        self._beside = home / f".{self.target.name[:100]}.{os.urandom(4).hex()}.tmp"
        self._unnamed = _open_unnamed(home)
        self.file: BinaryIO = open(self._beside, "xb") if self._unnamed is None else open(self._unnamed, "wb")  # noqa: SIM115
        cleanup.callback(self._discard)

    def finish(self) -> None:
        self.file.flush()
        if self.target.exists():  # a power cut must not cost the old contents too
            os.fsync(self.file.fileno())

    def publish(self) -> None:
        if self._unnamed is not None:
            # Any src_dir_fd makes Python call linkat, which follows this symbolic link.
            os.link(f"/proc/self/fd/{self._unnamed}", self._beside, src_dir_fd=self._unnamed)
        self.file.close()
        if self.target.exists():
            shutil.copymode(self.target, self._beside)
        self.target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(self._beside, self.target)

    def _discard(self) -> None:
        with suppress(OSError):  # closing repeats the write that failed
            self.file.close()
        self._beside.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    with _blaming(path), ExitStack() as cleanup:
        draft = _Draft(path, cleanup)
        yield draft.file
        draft.finish()
        draft.publish()


def write_together(
    writers: Mapping[Path, Callable[[BinaryIO], None]], may_mix: bool, makes_folders: bool = False
) -> None:
    """No file appears until all are written, and they then appear in order.

    Several renames are not one step. Unless old and new files `may_mix`, the old first file goes before any other is
    replaced and the new one comes last, so that an interruption leaves a set that visibly lacks it.
    """
    with ExitStack() as cleanup:
        drafts = {}
        for path in writers:
            with _blaming(path):
                drafts[path] = _Draft(path, cleanup, makes_folders)
        for path, draft in drafts.items():
            with _blaming(path):
                writers[path](draft.file)
                draft.finish()
        first, *others = drafts
        if others and not may_mix:
            drafts[first].target.unlink(missing_ok=True)
        for path in [first, *others] if may_mix else [*others, first]:
            with _blaming(path):
                drafts[path].publish()

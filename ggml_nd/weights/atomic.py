"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def _open_unnamed(folder: Path) -> int | None:
    """A file that even a kill leaves no trace of. Only Linux has them, and not on every file system."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666) if Path("/proc/self/fd").is_dir() else None
    except (AttributeError, OSError):
        return None


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(0, "it is not a regular file", str(path))
    beside = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    unnamed = _open_unnamed(target.parent)
    try:
        with open(beside, "xb") if unnamed is None else open(unnamed, "wb") as file:
            yield file
            file.flush()
            if target.exists():  # a power cut must not cost the old contents too
                os.fsync(file.fileno())
            if unnamed is not None:
                # Any src_dir_fd makes Python call linkat, which follows this symbolic link.
                os.link(f"/proc/self/fd/{unnamed}", beside, src_dir_fd=unnamed)
        if target.exists():
            shutil.copymode(target, beside)
        os.replace(beside, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        beside.unlink(missing_ok=True)

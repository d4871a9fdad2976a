"""Writes that leave either the whole result or nothing, and other work on files."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, and move it to `path` once it is on disk.

    A file replaces an older one. Folders are named by their content, so the first one stays.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch_folder = path.with_name(f".partial-{uuid.uuid4().hex}")
    scratch_folder.mkdir()
    scratch = scratch_folder / path.name
    try:
        yield scratch
        for written in scratch_folder.rglob("*"):
            if written.is_file():
                with written.open("rb") as file:
                    os.fsync(file.fileno())
        try:
            scratch.replace(path)
        except OSError:
            if not (scratch.is_dir() and path.is_dir()):
                raise
    finally:
        shutil.rmtree(scratch_folder, ignore_errors=True)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    content = save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def refresh(folder: Path) -> None:
    """NFS remembers for up to a minute that a file was absent, unless its folder is opened."""
    with suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY))


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """What changes whenever one of these files is replaced or edited."""
    stats = {str(path): path.stat() for path in paths}
    return [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()]


def cache_root() -> Path:
    """Where stages and downloaded datasets are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tagray"
    return Path(os.environ.get("TAGRAY_CACHE") or default).expanduser().resolve()

"""Writes that leave either the whole result or nothing, and other work on files."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tagray.errors import DiskFull

_SIZES = ".sizes.json"
DAY_S = 24 * 3600


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, and move it to `path` once it is on disk.

    A file replaces an older one. Folders are named by their content, so the first one stays
    unless it is damaged.
    """
    scratch_folder = path.with_name(f".partial-{uuid.uuid4().hex}")
    scratch = scratch_folder / path.name
    try:
        scratch_folder.mkdir(parents=True)
        yield scratch
        if scratch.is_dir():
            sizes = {file.name: file.stat().st_size for file in scratch.iterdir()}
            (scratch / _SIZES).write_text(json.dumps(sizes))
            if path.exists() and not is_whole(path):
                discard(path)
        for written in scratch_folder.rglob("*"):
            if written.is_file():
                with written.open("rb") as file:
                    os.fsync(file.fileno())
        try:
            scratch.replace(path)
        except OSError:
            if not (scratch.is_dir() and path.is_dir()):
                raise
    except OSError as error:
        if _is_full(error, path):
            raise DiskFull(
                f"There is no room left for {path}. Finished work is kept. Free some space, as "
                "with `tagray cache --prune`, and the same command continues."
            ) from None
        raise
    finally:
        shutil.rmtree(scratch_folder, ignore_errors=True)


def _is_full(error: OSError, path: Path) -> bool:
    if error.errno is None:  # NumPy reports only that it wrote too little.
        return shutil.disk_usage(path.parent).free < 1 << 20
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_whole(folder: Path) -> bool:
    """Whether a folder that `atomic` wrote still has each of its files, at its size."""
    try:
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except FileNotFoundError, ValueError:
        return False


def discard(path: Path) -> None:
    """Delete a file or a folder, which is never seen half deleted."""
    with suppress(FileNotFoundError):
        gone = path.rename(path.with_name(f".partial-{uuid.uuid4().hex}"))
        shutil.rmtree(gone, ignore_errors=True) if gone.is_dir() else gone.unlink()


def discard_abandoned(root: Path, pattern: str, before: float) -> None:
    """What killed processes left, if nothing in it has changed since `before`."""
    for path in root.glob(pattern):
        with suppress(FileNotFoundError):
            if max(each.stat().st_mtime for each in (path, *path.rglob("*"))) < before:
                discard(path)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> int:
    """Return the file's size."""
    # safetensors writes an array's memory as it lies, whatever its strides.
    content = save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    write_bytes(path, content)
    return len(content)


def opens(path: Path) -> bool:
    """Whether a safetensors file is there, and as long as its header says."""
    with suppress(FileNotFoundError, SafetensorError), safe_open(path, "np"):
        return True
    return False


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

"""Content hashes that agree across machines, Python versions and library versions."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    """A 64-bit hex name for JSON values, arrays, settings, dataclasses and whatever has a `key`."""
    text = json.dumps(parts, sort_keys=True, default=_describe)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        content = hashlib.sha256(np.ascontiguousarray(value).data)
        return [value.dtype.str, value.shape, content.hexdigest()]
    if isinstance(value, type):
        return [value.__name__, getattr(value, "version", None)]
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "key"):
        return value.key
    return [type(value).__name__, fields_of(value)]


def fields_of(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, less those declared with `compare=False`."""
    return {f.name: getattr(instance, f.name) for f in dataclasses.fields(instance) if f.compare}


def hash_each(texts: Iterable[str], salt: str = "") -> np.ndarray:
    """One uint64 per text. Sorting by it is a shuffle that ignores the order of the input."""
    hashes = (hashlib.blake2b(f"{salt}\0{text}".encode(), digest_size=8) for text in texts)
    return np.frombuffer(b"".join(h.digest() for h in hashes), dtype="<u8")

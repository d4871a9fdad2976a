"""The largest inputs that tagray takes. docs/own-data.md states them."""

from tagray.errors import TagrayError

MAX_RUNS = 100_000
MAX_NODES = 10_000_000
MAX_EDGES = 200_000_000
MAX_CLASSES = 10_000
MAX_TEXT_CHARS = 10_000_000
MAX_FILE_BYTES = 16 << 30


def check_limit(found: int, limit: int, what: str, place: object, fix: str) -> None:
    if found > limit:
        raise TagrayError(f"{place} has {found:,} {what}, and the limit is {limit:,}. {fix}")

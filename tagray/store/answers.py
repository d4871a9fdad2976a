"""An endpoint's answers, each put on disk as it arrives, so that none is paid for twice."""

import json
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tagray.console import console, count, progress_bar
from tagray.errors import TagrayError
from tagray.hashing import digest
from tagray.lm.endpoint import CHARS_PER_TOKEN, Ask
from tagray.store.shards import Item


class Answers:
    """A file per task, with a JSON line [item's hash, answer] for each answer."""

    def __init__(self, folder: Path, task: Ask) -> None:
        self.task, self.path = task, folder / f"{task.outputs()['text']}.jsonl"

    def missing(self, items: Sequence[Item]) -> list[Item]:
        held = self._read()
        return [item for item in dict.fromkeys(items) if digest(item) not in held]

    def estimate(self, items: Sequence[Item]) -> str:
        read = sum(len(self.task.prompt(item)) for item in items) // CHARS_PER_TOKEN
        return (
            f"{count(len(items), 'request')}, about {read:,} tokens in and at most "
            f"{len(items) * self.task.new_tokens:,} out"
        )

    def to(self, items: Sequence[Item], title: str) -> list[str]:
        """The answer to each item. It asks for those that are not held."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A second sweep waits, and then finds the answers.
        with FileLock(self.path.with_suffix(".lock")):
            if missing := self.missing(items):
                console.print(
                    f"Asking {self.task.endpoint.url} for {title}: {self.estimate(missing)}"
                )
                self._ask(missing, title)
        held = self._read()
        return [held[digest(item)] for item in items]

    def _ask(self, items: list[Item], title: str) -> None:
        writing, stopped = threading.Lock(), threading.Event()

        def ask(item: Item) -> None:
            if stopped.is_set():
                return
            try:
                line = json.dumps([digest(item), answer(item)])
                with writing:
                    file.write(f"\n{line}")  # On a new line, even if a crash cut the last one.
                    file.flush()
                os.fsync(file.fileno())
            except BaseException:
                stopped.set()
                raise

        with (
            self.task.session() as answer,
            self.path.open("a") as file,
            progress_bar(title, len(items)) as advance,
            ThreadPoolExecutor(_requests_at_once()) as pool,
        ):
            try:
                for done in as_completed([pool.submit(ask, item) for item in items]):
                    done.result()
                    advance(1)
            finally:  # The requests in flight are paid for, so the pool still waits for them.
                stopped.set()

    def _read(self) -> dict[str, str]:
        held = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):
                key, answer = json.loads(line)
                held[key] = answer
        return held


def _requests_at_once() -> int:
    value = os.environ.get("TAGRAY_WRITER_REQUESTS", "8")
    if not value.isdecimal() or not int(value):
        raise TagrayError(f"TAGRAY_WRITER_REQUESTS must be a whole number above 0, not {value!r}.")
    return int(value)

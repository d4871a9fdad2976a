"""Progress and notes, which go to stderr so that stdout holds results alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich import progress
from rich.console import Console

# Markup is off because names of datasets and classes are the user's text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. A log file gets a line per tenth in its place."""
    bar = progress.Progress(
        progress.TextColumn("{task.description:<14}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        disable=not (total and (console.is_terminal or console.is_jupyter)),
        speed_estimate_period=600,
        redirect_stdout=False,
    )
    bar.add_task(title, total=total)
    [task] = bar.tasks

    def advance(count: int) -> None:
        tenths = 10 * task.completed // total
        bar.advance(task.id, count)
        if bar.disable and 10 * task.completed // total > tenths:
            console.print(f"{title}: {task.completed:.0f}/{total} in {task.elapsed:.0f} s")

    with nullcontext() if bar.disable else bar:
        yield advance


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

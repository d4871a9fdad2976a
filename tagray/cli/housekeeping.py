"""`tagray cache` and `tagray init`"""

import shutil
from collections import defaultdict
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from tagray.errors import TagrayError

_STARTER = ("cluster.yaml", "cluster/*.yaml", "cluster/*.sbatch", "sweeps/*.py")


def cache(
    prune: Annotated[bool, typer.Option("--prune", help="Delete what has lain unused.")] = False,
    days: Annotated[float, typer.Option(min=0, help="For how long, with --prune.")] = 30,
) -> None:
    """List what the cache holds, or prune it. What a running sweep uses is never deleted."""
    from rich.filesize import decimal

    from tagray.files import cache_root
    from tagray.report.terminal import print_rows
    from tagray.store import upkeep

    root = cache_root()
    if prune:
        freed = decimal(sum(entry.size_bytes for entry in upkeep.prune(root, days)))
        typer.echo(f"Freed {freed} that had not been used for {days:g} days.")
    alike = defaultdict(list)
    for entry in sorted(upkeep.entries(root), key=lambda entry: -entry.size_bytes):
        alike[entry.kind, entry.title].append(entry)
    rows = [
        (
            *key,
            len(own),
            decimal(sum(entry.size_bytes for entry in own)),
            "in use"
            if any(e.in_use for e in own)
            else date.fromtimestamp(max(e.used_at for e in own)),
        )
        for key, own in alike.items()
    ]
    if rows:
        print_rows(["kind", "what", "entries", "size", "last used"], rows)
    total = sum(entry.size_bytes for own in alike.values() for entry in own)
    typer.echo(f"{root} holds {decimal(total)}.")


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path()) -> None:
    """Write cluster.yaml and the sweep scripts into a folder. It overwrites nothing."""
    package = Path(__file__).parents[1]
    # setup.py puts them into a wheel. A checkout has them at its root.
    source = package / "starter" if (package / "starter").exists() else package.parent
    files = {
        path: folder / path.relative_to(source)
        for pattern in _STARTER
        for path in sorted(source.glob(pattern))
    }
    for path, target in files.items():
        if target.exists() and target.read_bytes() != path.read_bytes():
            raise TagrayError(f"{target} exists and differs from tagray's. Name an empty folder.")
    for path, target in files.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    typer.echo(f"Wrote cluster.yaml, cluster/ and sweeps/ in {folder.resolve()}. From there, try:")
    typer.echo("  python sweeps/sheaformer_grid.py")

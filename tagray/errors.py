"""Errors that are the user's to fix, and so are shown without a traceback."""

import os
from collections.abc import Iterable
from difflib import get_close_matches


class TagrayError(Exception):
    """A mistake in a study or its inputs. The message names the place, the rule and the fix."""


class DiskFull(TagrayError):
    """Ends a sweep, since no later run could be stored either."""


def unknown(kind: str, name: str, known: Iterable[str], hint: str = "") -> TagrayError:
    """The error for a name that does not exist, with its near matches or else every choice."""
    by_lower_case = {choice.lower(): choice for choice in sorted(known)}
    near = [by_lower_case[match] for match in get_close_matches(name.lower(), by_lower_case)]
    parts = [f"Unknown {kind} {name!r}."]
    if near:
        parts.append(f"Did you mean {' or '.join(near)}?")
    elif by_lower_case:
        parts.append(f"Choose from: {', '.join(by_lower_case.values())}.")
    return TagrayError(" ".join([*parts, hint]).strip())


def refuse_download_in_job(what: str) -> None:
    if os.environ.get("TAGRAY_OFFLINE"):
        raise TagrayError(
            f"{what} is not in the cache, and jobs do not download. Run the same command with "
            "--fetch on the login node, with the same TAGRAY_CACHE and HF_HOME."
        )

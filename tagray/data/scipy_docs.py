"""The built-in graph: SciPy's public functions, linked where one's docstring names another."""

import importlib
import inspect
import re

import numpy as np

from tagray.data.graph import TextGraph, undirected

SUBPACKAGES = {
    "fft": "Fourier transforms",
    "integrate": "integration",
    "interpolate": "interpolation",
    "linalg": "linear algebra",
    "ndimage": "image processing",
    "optimize": "optimization",
}
# Small enough that the whole SheaFormer grid takes minutes on a laptop.
MAX_TOKENS = 48
SIZES = {"sheaformer.relation_tokens": 16, "sheaformer.epochs": 30}

_LABEL_WORDS = re.compile(rf"\b(?:scipy\.)?(?:{'|'.join(SUBPACKAGES)})\b\.?", re.IGNORECASE)
_SEE_ALSO = re.compile(r"^See Also\n-+\n(.*?)(?=^\S[^\n]*\n-{3,}$|\Z)", re.MULTILINE | re.DOTALL)
_SEE_ALSO_NAMES = re.compile(r"^(?::\w+:)?[\w`~][\w.,`~ ]*", re.MULTILINE)


def scipy_graph() -> TextGraph:
    """Docstrings are the texts, references the edges and the subpackage the label."""
    docstrings = _docstrings()
    position = {name: index for index, name in enumerate(docstrings)}
    pairs = [
        (position[name], position[other])
        for name, docstring in docstrings.items()
        for other in _references(name, docstring)
        if other in position
    ]
    return TextGraph(
        name="scipy",
        ids=list(docstrings),
        # The subpackage's name is the label, so it must not stay in the text.
        texts=[" ".join(_LABEL_WORDS.sub("", text).split()) for text in docstrings.values()],
        labels=np.array([list(SUBPACKAGES).index(name.split(".")[0]) for name in docstrings]),
        classes=tuple(SUBPACKAGES),
        class_names=tuple(SUBPACKAGES.values()),
        edges=undirected(np.array(pairs)),
        node_kind="function",
        edge_kind="refers to",
        max_tokens=MAX_TOKENS,
        defaults=SIZES,
    )


def _docstrings() -> dict[str, str]:
    found = {}
    for subpackage in SUBPACKAGES:
        module = importlib.import_module(f"scipy.{subpackage}")
        for name in sorted(module.__all__):
            member = getattr(module, name)
            if callable(member) and (docstring := inspect.getdoc(member)):
                found[f"{subpackage}.{name}"] = docstring
    return found


def _references(name: str, docstring: str) -> list[str]:
    """What a docstring names in backticks or under "See Also", as `subpackage.function`."""
    listed = _SEE_ALSO_NAMES.findall("\n".join(_SEE_ALSO.findall(docstring)))
    mentions = re.findall(r"`~?([\w.]+)`", docstring) + re.findall(r"[\w.]+", " ".join(listed))
    subpackage = name.split(".")[0]
    return [m.removeprefix("scipy.") if "." in m else f"{subpackage}.{m}" for m in mentions]

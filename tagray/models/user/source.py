"""A user's file and the local files that it imports, as they were when the study was planned.

Workers run this copy, so an edit during a sweep cannot give one run's id to other code.
"""

import ast
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from tagray.devices import is_out_of_memory
from tagray.errors import TagrayError
from tagray.hashing import digest

_MAIN = ""
_NEVER_LOCAL = {"tagray", "torch", "torch_geometric", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Source:
    files: dict[str, tuple[str, bytes]]
    """Each module's path and text, by its name. The user's own file has the empty name."""

    @classmethod
    def read(cls, path: Path) -> Source:
        """Local files are those beside it, in the working folder, or on sys.path uninstalled."""
        roots = [path.parent, Path.cwd(), *local_folders(sys.path)]
        first = cls(_with_imports(path, roots))
        first.module()
        added = local_folders(_finder.added_to_path)
        return cls(_with_imports(path, [*added, *roots])) if added else first

    @cached_property
    def key(self) -> str:
        return digest({name: text.hex() for name, (_, text) in self.files.items()})

    def module(self) -> ModuleType:
        """Imported from this copy, as is any local file that it imports later."""
        if _finder.source != self:
            for name in {*_finder.files, *(files := self._by_import_name())}:
                sys.modules.pop(name, None)
            _finder.source, _finder.files, _finder.added_to_path = self, files, []
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)
        before = list(sys.path)
        try:
            with self.blamed():
                return import_module(f"tagray_user_{self.key}")
        finally:  # So that one method's folders are never searched for another's files.
            _finder.added_to_path += [entry for entry in sys.path if entry not in before]
            sys.path[:] = before

    def _by_import_name(self) -> dict[str, tuple[str, bytes]]:
        return {name or f"tagray_user_{self.key}": file for name, file in self.files.items()}

    @contextmanager
    def blamed(self, otherwise: str | None = None) -> Iterator[None]:
        """Report an error at the last line of these files that it passed through."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, TagrayError) or is_out_of_memory(error):
                raise
            paths = [path for path, _ in self.files.values()]
            frames = traceback.extract_tb(error.__traceback__)
            places = [f"{f.filename}, line {f.lineno}" for f in frames if f.filename in paths]
            reason = str(error)
            if isinstance(error, SyntaxError):
                places, reason = [f"{error.filename}, line {error.lineno or 1}"], error.msg
            place = [otherwise or self.files[_MAIN][0], *places][-1]
            raise TagrayError(f"{place}: {type(error).__name__}: {reason}") from None


def local_folders(entries: Iterable[str]) -> list[Path]:
    """Those entries of an import path that hold no installed packages."""
    installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")]
    return [
        folder
        for folder in (Path(entry).absolute() for entry in entries)
        if folder.is_dir()
        and not any(map(folder.is_relative_to, installed))
        and not {"site-packages", "dist-packages"} & {*folder.parts}
        and not any(folder.glob("*.dist-info"))
    ]


def _with_imports(main: Path, roots: list[Path]) -> dict[str, tuple[str, bytes]]:
    files: dict[str, tuple[str, bytes]] = {}

    def add(name: str, path: Path) -> None:
        if name not in files:
            files[name] = str(path), path.read_bytes() if path.exists() else b""
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            for imported in _imports(files[name][1], package):
                for found in _located(imported, roots).items():
                    add(*found)

    add(_MAIN, main)
    return files


def _imports(text: bytes, package: str) -> Iterator[str]:
    """Whatever may be a module, inside functions too. Importing reports any syntax error."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    yield from [base, *(f"{base}.{alias.name}" for alias in node.names)]


def _located(name: str, roots: list[Path]) -> dict[str, Path]:
    """The file of a local module, and those of the packages above it."""
    parts = name.split(".")
    if parts[0] not in _NEVER_LOCAL:
        for root in roots:
            stem = root.joinpath(*parts).absolute()
            for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if path.is_file():
                    above = [parts[:end] for end in range(1, len(parts))]
                    packages = {".".join(p): root.joinpath(*p, "__init__.py") for p in above}
                    return packages | {name: path}
    return {}


class _Finder(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    source: Source | None = None
    files: dict[str, tuple[str, bytes]] = {}
    added_to_path: list[str] = []

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return spec_from_loader(fullname, self) if fullname in self.files else None

    def get_filename(self, fullname: str) -> str:
        return self.files[fullname][0]

    def get_data(self, path: str) -> bytes:
        return dict(self.files.values())[path]


_finder = _Finder()

"""`dataset.yaml`: where a graph's files and columns are, and what its parts are called."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from tagray.data.graph import UNLABELLED, TextGraph
from tagray.data.tables import read_text
from tagray.errors import TagrayError, unknown


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)
    shorthand: ClassVar[str]
    """The field that a bare value stands for."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {cls.shorthand: value}
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", str(key), cls.model_fields))
        return value

    @field_validator("text", mode="before", check_fields=False)
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class TableFile(_Part):
    shorthand = "file"

    file: str | None = None
    sheet: str | None = None
    encoding: str | None = None


class NodeTable(TableFile):
    id: str = "id"
    text: list[str] = Field(default=["text"], min_length=1)
    label: str = "label"
    split: str = "split"


class EdgeTable(TableFile):
    source: str = "source"
    target: str = "target"
    text: list[str] = Field(default=["text"], min_length=1)


class Class(_Part):
    shorthand = "name"

    name: str = ""
    description: str = ""


class Description(_Part):
    shorthand = "name"

    name: str | None = None
    nodes: NodeTable = NodeTable()
    edges: EdgeTable = EdgeTable()
    graph: str | None = None
    """A .pt file, in place of the two tables."""
    node: str = TextGraph.node_kind
    edge: str = TextGraph.edge_kind
    classes: dict[str, Class] = {}
    """By label. A list names the labels 0, 1, 2, ..."""

    @field_validator("classes", mode="before")
    @classmethod
    def _numbered(cls, value: Any) -> Any:
        return dict(enumerate(value)) if isinstance(value, list) else value

    @classmethod
    def parse(cls, values: Any, place: str) -> Description:
        if not isinstance(values, dict):
            raise TagrayError(f"{place} must hold lines of `key: value`.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            where = ", ".join([place, *map(str, first["loc"])])
            raise TagrayError(f"{where}: {first['msg'].removeprefix('Value error, ')}") from None

    @classmethod
    def read(cls, path: Path) -> Description:
        try:
            # The base loader keeps every value as text, so labels such as 007 and `no` survive.
            return cls.parse(yaml.load(read_text(path), yaml.BaseLoader) or {}, str(path))
        except yaml.YAMLError as error:
            raise TagrayError(f"{path} is not valid YAML: {error}") from None

    def describe(self, graph: TextGraph) -> TextGraph:
        """The graph under this description's names."""
        graph = replace(
            graph, name=self.name or graph.name, node_kind=self.node, edge_kind=self.edge
        )
        if not self.classes:
            return graph
        order = {label: position for position, label in enumerate(self.classes)}
        for label in graph.classes:
            if label not in order:
                raise unknown("label", label, order, "`classes` must list every label.")
        positions = np.array([*(order[label] for label in graph.classes), UNLABELLED])
        descriptions = tuple(entry.description for entry in self.classes.values())
        return replace(
            graph,
            labels=positions[graph.labels],
            classes=tuple(order),
            class_names=tuple(entry.name or label for label, entry in self.classes.items()),
            class_descriptions=descriptions if any(descriptions) else None,
        )

"""A method's inputs: declared as stages, then opened as tensors."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tagray.hashing import digest, fields_of
from tagray.layers.sparse import Pattern, SparseMatrix
from tagray.lm.checkpoint import Checkpoint
from tagray.stages.adjacency import Adjacency
from tagray.store.cache import Stage, StageCache, StageFolder


@dataclass(frozen=True, eq=False)
class Inputs:
    """The stages that a run reads."""

    adjacency: Adjacency
    nodes: dict[str, Stage]
    """Stages with a row per node, under the names that `Batch.node` takes."""
    edges: dict[str, Stage] = field(default_factory=dict)
    """Stages with a row per kept edge and a spare one, under the names that `Batch.edge` takes."""
    tables: dict[str, Stage] = field(default_factory=dict)
    """Stages of any shape, whose arrays are `graph.tables[NAME][ARRAY]`."""
    pretrained: Stage | None = None
    """Starting values for some of the weights."""
    lm: Checkpoint | None = None
    """The language model that the method itself runs."""

    @cached_property
    def key(self) -> str:
        return digest(fields_of(self))

    @property
    def stages(self) -> list[Stage]:
        stages = [self.adjacency, *self.nodes.values(), *self.edges.values()]
        stages += self.tables.values()
        return [*stages, self.pretrained] if self.pretrained else stages


@dataclass(frozen=True)
class Sizes:
    """What a method needs to know to build its layers."""

    widths: dict[str, int]
    """Of each node and edge input, and of each table's matrices as `NAME.ARRAY`."""
    num_classes: int
    lm: Checkpoint | None = None
    classes: tuple[str, ...] = ()
    """As prompts name them."""

    def layers(self, name: str, hidden: int, num_layers: int) -> list[tuple[int, int]]:
        """(in, out) widths of layers that lead from an input to the logits."""
        return list(pairwise([self.widths[name], *[hidden] * (num_layers - 1), self.num_classes]))


class GraphTensors:
    """Inputs on a device. On a CPU they stay memory-mapped, so a machine's trials share them."""

    def __init__(
        self,
        inputs: Inputs,
        cache: StageCache,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        sparse: bool = False,
    ) -> None:
        self.device, self.dtype, self.sparse = device, dtype, sparse
        graph, arcs = inputs.adjacency.graph, cache[inputs.adjacency]
        self.num_nodes = graph.num_nodes
        self.arcs = Pattern(
            self._get(arcs, "offsets"), self._get(arcs, "neighbours"), graph.num_nodes
        )
        # The last entry is for padding arcs, and points at the edge inputs' spare row.
        self.arc_edges = F.pad(self._get(arcs, "arc_edges"), (0, 1), value=len(arcs["kept"]))
        self.scale = (self.arcs.offsets.diff() + 1).to(dtype).rsqrt()
        self.nodes = {name: self._matrix(cache[stage]) for name, stage in inputs.nodes.items()}
        self.edges = {name: self._get(cache[stage], "x") for name, stage in inputs.edges.items()}
        widths = {name: x.shape[-1] for name, x in (self.nodes | self.edges).items()}
        self.tables: dict[str, dict[str, Tensor]] = {}
        for name, stage in inputs.tables.items():
            folder = cache[stage]
            table = self.tables[name] = {key: self._get(folder, key) for key in folder.arrays()}
            widths |= {f"{name}.{key}": x.size(-1) for key, x in table.items() if x.dim() > 1}
        names = graph.class_names or graph.classes
        self.sizes = Sizes(widths, len(names), inputs.lm, names)
        weights = cache[inputs.pretrained].arrays() if inputs.pretrained else {}
        self.pretrained = {name: torch.from_numpy(array) for name, array in weights.items()}

    @cached_property
    def adjacency(self) -> SparseMatrix:
        return SparseMatrix(self.arcs, torch.ones_like(self.arcs.columns, dtype=self.dtype))

    @cached_property
    def edge_index(self) -> Tensor:
        """[2, arcs], as PyG's layers take them."""
        return torch.stack([self.arcs.columns, self.arcs.rows])

    def _get(self, folder: StageFolder, name: str) -> Tensor:
        tensor = torch.from_numpy(folder[name])
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def _matrix(self, folder: StageFolder) -> Tensor | SparseMatrix:
        if "x" in folder:
            return self._get(folder, "x")
        offsets, columns, values = (self._get(folder, n) for n in ("offsets", "columns", "values"))
        matrix = SparseMatrix(Pattern(offsets, columns, int(folder["width"][0])), values)
        return matrix if self.sparse else matrix.to_dense()

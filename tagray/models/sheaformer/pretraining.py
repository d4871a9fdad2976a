"""Language-structure pre-training (eq. 3 and 7 to 9)."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tagray.devices import default_device
from tagray.errors import TagrayError
from tagray.lm.checkpoint import Checkpoint
from tagray.lm.encode import NO_TOKEN
from tagray.models.sheaformer.adapter import Adapter, Architecture
from tagray.stages.adjacency import Adjacency
from tagray.stages.text import NodeStates
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.training.batch import Batch
from tagray.training.checkpoints import Checkpointer
from tagray.training.loop import train_all_epochs
from tagray.training.method import Method, TrainConfig
from tagray.training.plain import PlainExecutor
from tagray.training.schedule import Schedule
from tagray.training.tensors import GraphTensors, Inputs, Sizes


@dataclass(frozen=True, eq=False)
class Pretraining(Stage):
    """The adapter's weights after it has learned to help the frozen head predict next tokens.

    It sees no label, so it serves every learning rate, batch size and ratio of an architecture.
    It trains on a sample of each node's tokens, since all of their states would not fit on a disk.
    """

    title = "pre-training"
    trains = True

    adjacency: Adjacency
    x: Stage
    relation: Stage | None
    start: Stage
    states: NodeStates
    token_scaler: Stage
    architecture: Architecture
    schedule: TrainConfig
    seed: int
    code_versions: tuple[int, int]
    """Of the method and of the loop."""

    @property
    def checkpoint(self) -> Checkpoint:
        return self.states.checkpoint

    def write(self, out: StageFolder, cache: StageCache) -> None:
        from tagray.lm.frozen import load

        edges = {"relation": self.relation} if self.relation else {}
        inputs = Inputs(self.adjacency, {"x": self.x}, edges, pretrained=self.start)
        graph = GraphTensors(inputs, cache, default_device())
        torch.manual_seed(self.seed)
        head = load(self.checkpoint).model.get_output_embeddings()
        model = NextToken(self, graph.sizes, cache, head).to(graph.device)
        model.load_learned(graph.pretrained)
        nodes = np.arange(graph.num_nodes)
        schedule = Schedule(self.seed, nodes, nodes * 0, len(nodes), self.schedule.batch_size)
        executor = PlainExecutor(model, graph, schedule)
        checkpoints = Checkpointer(cache.checkpoint_file(self))
        if not train_all_epochs(executor, checkpoints).isfinite():
            checkpoints.path.unlink(missing_ok=True)
            raise TagrayError("Pre-training diverged. Lower pretrain_lr.")
        for name, value in model.adapter.state_dict(prefix="adapter.").items():
            out[name] = value.cpu().numpy()


class NextToken(Method):
    """Fuses a node's sheaf vector with its tokens' states, for the LM's frozen head to read."""

    decoupled_weight_decay = True

    def __init__(
        self, stage: Pretraining, sizes: Sizes, cache: StageCache, head: torch.nn.Module
    ) -> None:
        super().__init__(stage.schedule, sizes)
        self.hops = stage.architecture.num_layers
        self.adapter = Adapter(stage.architecture, sizes)
        # The fusion's bias. What it learns holds for the whole corpus, so fine-tuning drops it.
        self.shift = torch.nn.Parameter(torch.zeros(sizes.widths["x"]))
        self.states = cache[stage.states]["token_states"]
        self.next_tokens = cache[stage.states]["next_tokens"]
        self.mean, self.std = (
            torch.nn.Buffer(torch.tensor(cache[stage.token_scaler][name]))
            for name in ("mean", "std")
        )
        # Not a submodule: the head keeps its own device and precision, and is not saved.
        self.head, self.head_dtype = head.__call__, head.get_parameter("weight").dtype

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        nodes, device = batch.outputs.cpu().numpy(), batch.graph.device
        states = torch.from_numpy(self.states[nodes]).to(device, torch.float32)
        tokens = torch.from_numpy(self.next_tokens[nodes]).to(device)
        h = self.adapter.sheaf(batch, dropout=0)
        fused = self.adapter.fuse(h[:, None], (states - self.mean) / self.std) + self.shift
        real = tokens != NO_TOKEN
        logits = self.head((fused[real] * self.std + self.mean).to(self.head_dtype)).to(device)
        return F.cross_entropy(logits.float(), tokens[real], reduction="sum") / max(len(logits), 1)

"""SheaFormer ("Text Attributed Graph Node Classification Using Sheaf Neural Networks and LLMs")."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.lm.encode import Encode
from tagray.lm.generate import Generate
from tagray.models.sheaformer.adapter import Adapter, Architecture, standardised
from tagray.models.sheaformer.pretraining import Pretraining
from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context
from tagray.stages.text import EdgeStates, GivenRelations, NodeStates, Relations
from tagray.stages.vectors import PrincipalAxes, Scaler
from tagray.training import loop
from tagray.training.batch import Batch
from tagray.training.method import Method, Probability, TrainConfig
from tagray.training.tensors import Inputs, Sizes

TASK_PROMPT = (
    "\nTask: There are the following categories: {classes}. "
    "Which category does this {node} belong to?\nAnswer:"
)
RELATION_REQUEST = "A: {{0}}\nB: {{1}}\nOne {node} {edge} the other. Describe their relationship."
RELATION_OPENING = "They are related because"


class SheaFormer(Method):
    """logits = Linear(Fusion(h + z)), for the sheaf vector h and the prompt's last state z.

    The paper's four stages: an LLM describes each edge (section 3.1), a sheaf diffuses the nodes'
    mean states along those descriptions (eq. 2, 4 to 6), the sheaf and the fusion are pre-trained
    on next tokens (eq. 7 to 9), and all of it is fine-tuned with a task prompt (eq. 10 to 12).
    docs/methods.md lists our choices where the paper is silent.
    """

    class Config(Architecture, TrainConfig):
        lr: PositiveFloat = 5e-5
        weight_decay: NonNegativeFloat = 0.01
        batch_size: PositiveInt | None = 32
        epochs: PositiveInt = 100
        patience: PositiveInt = 10
        stop_on: Literal["loss", "accuracy", "macro-f1"] = "accuracy"
        label_smoothing: Probability = 0.2
        dropout: Probability = 0.7
        prompt_scale: NonNegativeFloat = 1.0
        """The length of z, beside about 4 for h."""
        fanout: PositiveInt | None = 10
        """The most neighbours that a node hears from. Other edges get no relation."""
        relation_tokens: PositiveInt = 50
        relation_context: PositiveInt | None = None
        """How many tokens of each text the writer reads. None is `--max-tokens`."""
        pretrain_epochs: NonNegativeInt = 4
        pretrain_lr: PositiveFloat = 3e-4
        pretrain_tokens: PositiveInt = 16
        pretrain_per_seed: bool = False

    grid = {"lr": [1e-5, 5e-5, 1e-4], "batch_size": [16, 32, 64]}
    reads = "lm"
    stackable = decoupled_weight_decay = True

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        graph, lm = context.graph, context.lm
        prompt = TASK_PROMPT.format(
            classes=", ".join(context.described_classes), node=graph.node_kind
        )
        encode = Encode(lm, context.text.max_tokens, prompt, config.pretrain_tokens)
        states = NodeStates(encode, graph)
        adjacency = Adjacency(graph, config.fanout)
        relations = _relations(config, context, adjacency)
        edge_states = EdgeStates(Encode(lm, context.text.max_tokens), relations)
        x = context.scaled("x", states, "mean")
        relation = context.scaled("relation", edge_states, "mean")
        start = PrincipalAxes(x, config.stalk * config.channels, "adapter.node_in.weight")
        pretraining = Pretraining(
            adjacency=adjacency,
            x=x,
            relation=relation,
            start=start,
            states=states,
            token_scaler=Scaler("tokens", states, "token_states"),
            architecture=Architecture(**config.model_dump(include=set(Architecture.model_fields))),
            schedule=TrainConfig(
                lr=config.pretrain_lr,
                weight_decay=0.01,
                batch_size=32,
                epochs=max(config.pretrain_epochs, 1),
            ),
            seed=context.seed,
            code_versions=(cls.version, loop.VERSION),
        )
        return Inputs(
            adjacency,
            nodes={"x": x, "prompted": context.scaled("prompted", states, "prompted")},
            edges={"relation": relation},
            pretrained=pretraining if config.pretrain_epochs else start,
        )

    @classmethod
    def inputs_depend_on_seed(cls, config: Config) -> bool:
        return config.pretrain_per_seed

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.hops = config.num_layers
        self.adapter = Adapter(config, sizes)
        # From zero, so that the paper's small learning rates need not first undo a random head.
        self.head = nn.Linear(sizes.widths["x"], sizes.num_classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, batch: Batch) -> Tensor:
        h = self.adapter.sheaf(batch, self.config.dropout)
        z = self.config.prompt_scale * batch.node("prompted", outputs_only=True)
        return self.head(standardised(self.adapter.fuse(h, z)))


def _relations(
    config: SheaFormer.Config, context: Context, adjacency: Adjacency
) -> Relations | GivenRelations:
    graph, writer = context.graph, context.text.writer
    if writer is None and graph.edge_texts is not None:
        return GivenRelations(adjacency)
    node, edge = (
        words.replace("{", "{{").replace("}", "}}") for words in (graph.node_kind, graph.edge_kind)
    )
    task = Generate(
        lm=writer or context.lm,
        request=RELATION_REQUEST.format(node=node, edge=edge),
        opening=RELATION_OPENING,
        slot_tokens=config.relation_context or context.text.max_tokens,
        new_tokens=config.relation_tokens,
    )
    return Relations(task, adjacency)

"""SheaFormer ("Text Attributed Graph Node Classification Using Sheaf Neural Networks and LLMs")."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor, nn

from tagray.lm.encode import Encode
from tagray.models.sheaformer.adapter import Adapter, Architecture, standardised
from tagray.models.sheaformer.pretraining import Pretraining
from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context, Dependence
from tagray.stages.text import EdgeStates, NodeStates
from tagray.stages.vectors import PrincipalAxes, Scaler
from tagray.stages.writing import GivenRelations, Relations, literal
from tagray.training import loop
from tagray.training.batch import Batch
from tagray.training.early_exit import EarlyExit
from tagray.training.fields import receptive_fields
from tagray.training.method import (
    Method,
    Outputs,
    Probability,
    Reads,
    StopOn,
    TrainConfig,
    cross_entropy,
)
from tagray.training.tensors import Inputs, Sizes
from tagray.training.text_method import zeroed

PROMPTS = {
    "task": (
        "\nTask: There are the following categories: {classes}. "
        "Which category does this {node} belong to?\nAnswer:"
    ),
    "question": "\nQuestion: Is this {node} about {classes}?\nAnswer: It is about",
    "topic": "\nIn one word, the topic of this {node} is",
}
RELATION_REQUEST = "A: {{0}}\nB: {{1}}\nOne {node} {edge} the other. Describe their relationship."
RELATION_OPENING = "They are related because"


class SheaFormer(Method):
    """logits = Linear(Fusion(h + z)), for the sheaf vector h and the prompt's last state z.

    The paper's four stages: an LLM describes each edge (section 3.1), a sheaf diffuses the nodes'
    mean states along those descriptions (eq. 2, 4 to 6), the sheaf and the fusion are pre-trained
    on next tokens (eq. 7 to 9), and all of it is fine-tuned with a task prompt (eq. 10 to 12).
    docs/sheaformer.md lists our choices where the paper is silent.
    """

    class Config(Architecture, TrainConfig):
        lr: PositiveFloat = 5e-5
        weight_decay: NonNegativeFloat = 0.01
        batch_size: PositiveInt | None = 32
        epochs: PositiveInt = 100
        patience: PositiveInt = 10
        stop_on: StopOn = "accuracy"
        label_smoothing: Probability = 0.2
        dropout: Probability = 0.7
        prompt: str | None = "task"
        """One of PROMPTS, or a text like them. With None, z is the text's mean state."""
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
        early_exit: bool = False
        """Adds a head before each sheaf layer, and stops when two in a row agree."""

        @field_validator("prompt")
        @classmethod
        def _is_a_name_or_a_text(cls, prompt: str | None) -> str | None:
            if prompt is not None and prompt not in PROMPTS and len(prompt.split()) < 2:
                raise ValueError(f"It must be {', '.join(PROMPTS)}, none, or a text of your own")
            return prompt

    grid = {"lr": [1e-5, 5e-5, 1e-4], "batch_size": [16, 32, 64]}
    reads = Reads(lm="causal", writer=True)
    stackable = decoupled_weight_decay = True

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        graph, lm = context.graph, context.lm
        prompt = _prompt(config, context)
        encode = Encode(lm, context.text.max_tokens, prompt, config.pretrain_tokens)
        states = NodeStates(encode, graph)
        adjacency = Adjacency(graph, config.fanout)
        x = context.scaled("x", states, "mean")
        relation = None
        if config.edge_text:
            relations = _relations(config, context, adjacency)
            edge_states = EdgeStates(Encode(lm, context.text.max_tokens), relations)
            relation = context.scaled("relation", edge_states, "mean")
        start = PrincipalAxes(x, config.stalk * config.channels, "adapter.node_in.weight")
        pretraining = Pretraining(
            adjacency=adjacency,
            x=x,
            relation=relation,
            start=start,
            states=states,
            token_scaler=Scaler("tokens", states, "token_states"),
            architecture=Architecture.within(config),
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
            nodes={
                "x": x,
                "prompted": context.scaled("prompted", states, "prompted") if prompt else x,
            },
            edges={"relation": relation} if relation else {},
            pretrained=pretraining if config.pretrain_epochs else start,
        )

    @classmethod
    def inputs_depend_on(cls, config: Config) -> Dependence:
        return "seed" if config.pretrain_per_seed else "graph"

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.hops = config.num_layers
        self.adapter = Adapter(config, sizes)
        width, exits = sizes.widths["x"], config.num_layers * config.early_exit
        self.head = zeroed(nn.Linear(width, sizes.num_classes))
        self.exits = nn.ModuleList(
            zeroed(nn.Linear(width, sizes.num_classes)) for _ in range(exits)
        )

    def fused(self, batch: Batch, state: Tensor) -> Tensor:
        z = self.config.prompt_scale * batch.node("prompted", outputs_only=True)
        return standardised(self.adapter.fuse(self.adapter.widened(state), z))

    def forward(self, batch: Batch) -> Tensor:
        *_, last = self.adapter.states(batch, self.config.dropout)
        return self.head(self.fused(batch, last))

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        """The exits' losses train only their heads, so the rest is the same run without them."""
        *earlier, last = self.adapter.states(batch, self.config.dropout)
        logits = [self.head(self.fused(batch, last))] + [
            head(self.fused(batch, state).detach())
            for head, state in zip(self.exits, earlier, strict=False)
        ]
        first, *rest = (cross_entropy(x, labels, self.config.label_smoothing) for x in logits)
        return sum(rest, first)

    @classmethod
    def has_read_out(cls, config: Config) -> bool:
        return config.early_exit

    def read_out(self, batch: Batch) -> Outputs:
        """A node that leaves after k layers never looks further than k hops."""
        if not self.config.early_exit:
            return super().read_out(batch)
        exits, graph, outputs = EarlyExit(), batch.graph, batch.outputs
        for hops, head in enumerate([*self.exits, self.head]):
            batch = Batch(graph, hops, receptive_fields(graph.arcs, outputs[None], hops)[0])
            *_, state = self.adapter.states(batch, dropout=0)
            if not len(outputs := outputs[exits.update(head(self.fused(batch, state)))]):
                break
        return {"logits": exits.logits, "layers": exits.heads_used - 1}


def _prompt(config: SheaFormer.Config, context: Context) -> str:
    template = PROMPTS.get(config.prompt or "", config.prompt or "").replace("\\n", "\n")
    template = template.replace("{node}", context.graph.node_kind)
    if "{classes}" in template:
        return template.replace("{classes}", ", ".join(context.described_classes))
    return template


def _relations(
    config: SheaFormer.Config, context: Context, adjacency: Adjacency
) -> Relations | GivenRelations:
    graph, writer = context.graph, context.text.writer
    if writer is None and graph.edge_texts is not None:
        return GivenRelations(adjacency)
    request = RELATION_REQUEST.format(node=literal(graph.node_kind), edge=literal(graph.edge_kind))
    task = context.writing(
        request, RELATION_OPENING, config.relation_context, config.relation_tokens
    )
    return Relations(task, adjacency)

"""LLaGA (Chen et al., 2024), as in the thesis's sections 2.2.2 and 2.2.3."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.lm.checkpoint import SENTENCE_ENCODER
from tagray.lm.continuation import Continuation, Opening, log_likelihoods, positions
from tagray.models.llaga.prompt import WORDINGS, Prompt
from tagray.models.llaga.templates import laplacian_code, tree_size, tree_slots
from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context
from tagray.stages.structure import Hops
from tagray.stages.subgraphs import Children
from tagray.stages.text import Tokens
from tagray.store.cache import Stage
from tagray.training.batch import Batch
from tagray.training.method import Outputs, Probability, Reads
from tagray.training.tensors import GraphTensors, Inputs, Sizes
from tagray.training.text_method import FineTuneConfig, TextMethod

_CERTAIN = 20.0
"""The logit of a generated answer, beside 0 for the other classes."""


class LLaGA(TextMethod):
    """A projector turns a template of node vectors into tokens of a frozen LM's prompt (eq. 2.13).

    Only the projector learns, on the answer's tokens. A class's logit is the log-likelihood of its
    name as the whole answer, which also picks the epoch.
    """

    class Config(FineTuneConfig):
        lr: PositiveFloat = 2e-3
        weight_decay: NonNegativeFloat = 0.0
        batch_size: PositiveInt = 16
        warmup: Probability = 0.03
        lr_decay: Literal["linear", "cosine", "none"] = "cosine"
        template: Literal["ho", "nd"] = "ho"
        hops: PositiveInt = 4
        """Of the Hop-Field Overview."""
        depth: PositiveInt = 2
        """Of the Neighbourhood Detail tree."""
        fanout: PositiveInt = 10
        projector: Literal["linear", "mlp"] = "linear"
        prompt: Literal["task-first", "thesis"] = "task-first"
        """With the task first, the list of classes is read once and not for every node."""
        centre_text: bool = False
        scoring: Literal["likelihood", "generation"] = "likelihood"

        @property
        def graph_tokens(self) -> int:
            return self.hops + 1 if self.template == "ho" else tree_size(self.fanout, self.depth)

    grid = {"lr": [5e-4, 2e-3], "template": ["ho", "nd"]}
    reads = Reads(features=SENTENCE_ENCODER, lm="causal")
    after_training = ("scoring",)

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        graph, lm, adjacency = context.graph, context.lm, Adjacency(context.graph)
        words = {"node": graph.node_kind, "count": len(graph.classes)}
        words["classes"] = ", ".join(context.described_classes)
        before, between, after = (part.format(**words) for part in WORDINGS[config.prompt])
        tables: dict[str, Stage] = {
            "prompt": Prompt(
                lm,
                (before, between, after),
                context.class_names,
                config.graph_tokens,
                config.centre_text,
            )
        }
        if config.centre_text:
            tables["tokens"] = Tokens(lm, graph, context.text.max_tokens, special=False)
        x = context.features()
        if config.template == "nd":
            tables["children"] = Children(Adjacency(graph, config.fanout))
        else:
            x = Hops(adjacency, x, config.hops)
        return Inputs(adjacency, nodes={"x": x}, tables=tables, lm=lm)

    def __init__(self, config: Config, sizes: Sizes) -> None:
        from tagray.lm.frozen import load

        super().__init__(config, sizes)
        lm = load(self.checkpoint)
        self.language_model, self.tokenizer, self.classes = lm.model, lm.tokenizer, sizes.classes
        self.code = laplacian_code(config.fanout, config.depth) if config.template == "nd" else None
        width = sizes.widths["x"] + (0 if self.code is None else len(self.code))
        out = lm.model.get_input_embeddings().embedding_dim
        self.projector = nn.Sequential(nn.Linear(width, out))
        if config.projector == "mlp":
            self.projector.extend([nn.GELU(), nn.Linear(out, out)])
        self.opening: Opening | None = None
        self.recomputes = False

    def train(self, mode: bool = True) -> LLaGA:
        self.training = mode  # The frozen LM keeps its dropout off.
        return self

    def checkpoint_gradients(self) -> None:
        self.recomputes = True

    def lengths(self, graph: GraphTensors, outputs: Tensor) -> Tensor:
        prompt = graph.tables["prompt"]
        fixed = self.config.graph_tokens + len(prompt["between"]) + len(prompt["after"])
        text = super().lengths(graph, outputs) if self.config.centre_text else 0 * outputs
        return fixed + text.clamp(max=prompt["text_room"])

    def graph_sequence(self, batch: Batch) -> Tensor:
        """[outputs, graph tokens, width]. In a tree, a placeholder's vector is zero (eq. 2.12)."""
        if self.code is None:
            return batch.node("x")
        x, children = batch.graph.nodes["x"], batch.graph.tables["children"]["slots"]
        assert isinstance(x, Tensor)
        slots = tree_slots(children, batch.nodes, self.config.depth)
        vectors = x[slots.clamp(max=len(x) - 1)] * (slots < len(x))[..., None]
        return torch.cat([vectors, self.code.to(x).expand(len(slots), -1, -1)], -1)

    def question(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The embeddings and the mask of all that follows the prompt's opening."""
        prompt, rows = batch.graph.tables["prompt"], batch.num_outputs
        between, after = (prompt[name].expand(rows, -1) for name in ("between", "after"))
        text, text_mask = between[:, :0], between[:, :0].bool()
        if self.config.centre_text:
            text, text_mask = (part[:, : prompt["text_room"]] for part in batch.tokens())
        words = self._embed(torch.cat([between, text, after], 1))
        graph = self.projector(self.graph_sequence(batch)).to(words)
        mask = F.pad(text_mask, (graph.size(1) + between.size(1), after.size(1)), value=True)
        return torch.cat([graph, words], 1), mask

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        """The mean over nodes of the mean over the answer's tokens."""
        answers = batch.graph.tables["prompt"]["answers"][labels]
        answers = answers[:, (answers >= 0).any(0)]
        counted, (question, mask) = answers >= 0, self.question(batch)
        embeddings = torch.cat([question, self._embed(answers[:, :-1].clamp(min=0))], 1)
        mask = torch.cat([mask, counted[:, 1:]], 1)
        read = self._read_again if self.recomputes else lambda b, *rest: self._start(b).read(*rest)
        states = read(batch, embeddings, mask)[:, -answers.size(1) :]
        scores = log_likelihoods(self.language_model, states[counted], answers[counted][:, None])
        weights = counted / counted.sum(1, keepdim=True)
        return -(scores[:, 0] * weights[counted]).sum() / len(labels)

    def forward(self, batch: Batch) -> Tensor:
        return self.likelihoods(batch, *self.asked(batch))

    def asked(self, batch: Batch) -> tuple[Continuation, Tensor]:
        """The prompts as the LM has read them, and their last states."""
        sequences = self._start(batch)
        return sequences, sequences.read(*self.question(batch))[:, -1]

    def likelihoods(self, batch: Batch, sequences: Continuation, last: Tensor) -> Tensor:
        """Each name is read as a continuation of the prompts, and then forgotten."""
        answers, model = batch.graph.tables["prompt"]["answers"], self.language_model
        scores = log_likelihoods(model, last, answers[:, 0].expand(len(last), -1))
        for number, answer in enumerate(answers):
            tokens = answer[answer >= 0].expand(len(last), -1)
            states = sequences.read(self._embed(tokens[:, :-1]), keep=False)
            rest = log_likelihoods(model, states.flatten(0, 1), tokens[:, 1:].reshape(-1, 1))
            scores[:, number] += rest.view(len(last), -1).sum(1)
        return scores

    @classmethod
    def has_read_out(cls, config: Config) -> bool:
        return config.scoring == "generation"

    def read_out(self, batch: Batch) -> Outputs:
        if self.config.scoring == "likelihood":
            return super().read_out(batch)
        return self.matched(self.generate(batch, *self.asked(batch)))

    def read_out_and_forward(self, batch: Batch) -> Outputs:
        asked = self.asked(batch)
        plain = self.likelihoods(batch, *asked)
        return {"plain_logits": plain, **self.matched(self.generate(batch, *asked))}

    def matched(self, written: list[str]) -> Outputs:
        """A generated answer counts only if it is a class's name, apart from space around it."""
        answers = [text.strip() for text in written]
        named = torch.tensor([[answer == name for name in self.classes] for answer in answers])
        return {"logits": _CERTAIN * named, "answer": answers, "invalid": ~named.any(1)}

    def generate(self, batch: Batch, sequences: Continuation, last: Tensor) -> list[str]:
        """Greedily, for as many tokens as the longest name and its end take."""
        prompt, head = batch.graph.tables["prompt"], self.language_model.get_output_embeddings()
        written = prompt["ends"].new_empty(batch.num_outputs, 0)
        while True:
            token = head(last.to(self.language_model.dtype)).argmax(-1, keepdim=True)
            written = torch.cat([written, token.to(written.device)], 1)
            ended = torch.isin(written, prompt["ends"]).cumsum(1) > 0
            if ended[:, -1].all() or written.size(1) == prompt["answers"].size(1):
                rows = zip(written, ended, strict=True)
                return self.tokenizer.batch_decode([ids[~cut].tolist() for ids, cut in rows])
            last = sequences.read(self._embed(token))[:, -1]

    def _start(self, batch: Batch) -> Continuation:
        if self.opening is None:
            self.opening = Opening(self.language_model, batch.graph.tables["prompt"]["before"])
        return Continuation(self.language_model, self.opening, batch.num_outputs)

    def _read_again(self, batch: Batch, embeddings: Tensor, mask: Tensor) -> Tensor:
        """With gradient checkpointing, which cannot use a cache and so reads the opening too."""
        from tagray.lm.frozen import recomputing

        before = self._embed(batch.graph.tables["prompt"]["before"].expand(len(mask), -1))
        mask = F.pad(mask, (before.size(1), 0), value=True)
        with recomputing(self.language_model):
            return self.language_model.base_model(
                inputs_embeds=torch.cat([before, embeddings], 1),
                attention_mask=mask,
                position_ids=positions(mask),
                use_cache=False,
            ).last_hidden_state

    def _embed(self, ids: Tensor) -> Tensor:
        return self.language_model.get_input_embeddings()(ids)

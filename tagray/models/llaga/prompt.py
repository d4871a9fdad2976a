"""LLaGA's prompt, as the tokens around the graph and the centre's text."""

from dataclasses import dataclass

import numpy as np

from tagray.errors import TagrayError
from tagray.lm.checkpoint import Checkpoint
from tagray.store.cache import Stage, StageCache, StageFolder

# In each: what stands before the graph, what introduces the centre's text, and what ends it.
WORDINGS = {
    "task-first": (
        "Classify a {node} into one of these classes: {classes}. Answer with the class's name.\n"
        "The {node} and its neighbours:",
        "\nIts text: ",
        "",
    ),
    "thesis": (
        "Given a node-centered graph: ",
        ", the node feature of center node is ",
        ". We need to classify the center node into {count} classes: {classes}. Please tell me "
        "which class the center node belongs to? Directly tell me the class name.",
    ),
}
_FEWEST_TEXT_TOKENS = 16


@dataclass(frozen=True, eq=False)
class Prompt(Stage):
    """Token ids.

    before, between, after    the wording, in the model's own chat template
    answers                   [classes, longest]: each name and the end of the turn, then -1
    ends                      the tokens that end an answer
    text_room                 [1]: how much of the centre's text fits in the model's context
    """

    title = "prompt"

    lm: Checkpoint
    wording: tuple[str, str, str]
    answers: tuple[str, ...]
    graph_tokens: int
    centre_text: bool

    @property
    def checkpoint(self) -> Checkpoint:
        return self.lm

    def write(self, out: StageFolder, cache: StageCache) -> None:
        for name, array in self.arrays().items():
            out[name] = array

    def check(self) -> None:
        self.lm.fetch(weights=False)
        self.arrays()

    def arrays(self) -> dict[str, np.ndarray]:
        from tagray.lm.frozen import load

        lm, context = load(self.lm), self.lm.context_tokens
        if "recurrent" in lm.layer_kinds:
            raise TagrayError(
                f"{self.lm.label} has recurrent layers, and llaga needs a model that can go back "
                "to an earlier token. Name one with attention alone."
            )
        opening, closing = lm.frame()
        before, between, after = lm.tokenize(self.wording, 2 * context)
        parts = {
            "before": opening + before,
            "between": between if self.centre_text else [],
            "after": after + closing,
        }
        ends = lm.end_ids()
        answers = [[*name, ends[0]] for name in lm.tokenize(self.answers, context)]
        longest = max(map(len, answers))
        needed = sum(map(len, parts.values())) + self.graph_tokens + longest
        if needed + self.centre_text * _FEWEST_TEXT_TOKENS > context:
            raise TagrayError(
                f"{self.lm.label} reads {context} tokens, and LLaGA's prompt takes {needed} "
                f"without the centre's text, {self.graph_tokens} of them for the graph. Use a "
                "model with a longer context, template=ho, a smaller fanout or shorter class names."
            )
        padded = [ids + [-1] * (longest - len(ids)) for ids in answers]
        rest = {"answers": padded, "ends": ends, "text_room": [context - needed]}
        return {name: np.array(ids, dtype=np.int64) for name, ids in (parts | rest).items()}

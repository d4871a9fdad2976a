"""GIANT (Chien et al., 2022)."""

from dataclasses import dataclass
from math import ceil, log2
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.layers.sparse import ragged_entries
from tagray.models.cascade import Cascade, CascadeConfig, language_model, on_embeddings
from tagray.models.fine_tuned import BERT_BASE, ClassifierConfig, FineTuned
from tagray.stages.adjacency import Adjacency, adjacency_matrix
from tagray.stages.context import Context, Dependence
from tagray.stages.structure import node_matrix
from tagray.stages.words import Vocabulary, WordFeatures
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.training.batch import Batch
from tagray.training.method import Outputs
from tagray.training.tensors import Inputs, Sizes
from tagray.training.text_method import zeroed

_LEAF_NODES, _MOST_SPLITS, _TWO_MEANS_STEPS = 8, 12, 10


class GIANT(Cascade):
    """The LM learns, without labels, in which clusters a node's neighbours lie. Then a GNN.

    It is trained at one level of the cluster tree after another, from coarse to fine. Departures:
    the tree ends at 4,096 clusters, so a softmax over all of a level replaces the sampled
    one-against-all losses of XR-Transformer.
    """

    class Config(CascadeConfig):
        encoder: str = BERT_BASE
        lm_lr: PositiveFloat = 6e-5
        lm_epochs: PositiveInt = 2
        """At each level."""
        levels: PositiveInt = 3
        pretrain_per_seed: bool = False

    @classmethod
    def inputs_depend_on(cls, config: Config) -> Dependence:
        return "seed" if config.pretrain_per_seed else "graph"

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        graph, model = context.graph, None
        splits = min(max(int(log2(graph.num_nodes / _LEAF_NODES)), 1), _MOST_SPLITS)
        words = WordFeatures(graph, Vocabulary("words", graph), tfidf=True)
        tree = ClusterTree(Adjacency(graph), words, splits)
        for level in range(1, config.levels + 1):
            model = language_model(
                context,
                f"LM {level}",
                config,
                NeighbourPredictor,
                start=model,
                targets={"tree": tree},
                splits=ceil(splits * level / config.levels),
            )
        assert model is not None
        return on_embeddings(context, x=model)


@dataclass(frozen=True, eq=False)
class ClusterTree(Stage):
    """clusters [splits + 1, nodes]: each node's cluster after 0, 1, ... halvings of all clusters.

    A node is described by its neighbours' summed TF-IDF, and halving is balanced spherical 2-means.
    """

    title = "cluster tree"

    adjacency: Adjacency
    words: Stage
    splits: int

    def write(self, out: StageFolder, cache: StageCache) -> None:
        from sklearn.preprocessing import normalize

        x = normalize(adjacency_matrix(cache[self.adjacency]) @ node_matrix(cache[self.words]))
        clusters = np.zeros((self.splits + 1, x.shape[0]), dtype=np.int64)
        random = np.random.RandomState(0)
        for depth in range(self.splits):
            for cluster in np.unique(clusters[depth]):
                nodes = np.flatnonzero(clusters[depth] == cluster)
                clusters[depth + 1, nodes] = 2 * cluster + _halved(x[nodes], random)
        out["clusters"] = clusters


def _halved(x: Any, random: np.random.RandomState) -> np.ndarray:
    from sklearn.preprocessing import normalize

    size = x.shape[0]
    side = random.permutation(size) >= size // 2
    for _ in range(_TWO_MEANS_STEPS):
        first, second = normalize(np.stack([~side, side]).astype(np.float32) @ x)
        side = (x @ (second - first)).argsort(kind="stable").argsort() >= size // 2
    return side


class NeighbourPredictor(FineTuned):
    class Config(ClassifierConfig):
        splits: NonNegativeInt = 0
        """The level of the tree."""

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        # Named by its level, so that the next level takes over the encoder and not the head.
        self.head: Any = nn.Sequential()
        self.head.add_module(
            f"level{config.splits}", zeroed(nn.Linear(self.width, 2**config.splits))
        )

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        graph = batch.graph
        arc, owner = ragged_entries(graph.arcs.offsets, batch.outputs)
        cluster = graph.tables["tree"]["clusters"][self.config.splits, graph.arcs.columns[arc]]
        surprise = -self(batch).log_softmax(1)[owner, cluster]
        return (surprise / torch.bincount(owner)[owner]).sum() / batch.num_outputs

    def read_out(self, batch: Batch) -> Outputs:
        return {"embedding": self.embed(batch)}

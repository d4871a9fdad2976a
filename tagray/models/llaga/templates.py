"""The Neighbourhood Detail template: a node's sampled tree, as a sequence of fixed shape."""

import numpy as np
import torch
from torch import Tensor


def tree_size(fanout: int, depth: int) -> int:
    return sum(fanout**level for level in range(depth + 1))


def tree_slots(children: Tensor, roots: Tensor, depth: int) -> Tensor:
    """[roots, tree size]: the nodes in level order, from the slots of a `Children` stage."""
    levels = [roots[:, None]]
    for _ in range(depth):
        levels.append(children[levels[-1]].flatten(1))
    return torch.cat(levels, 1)


def laplacian_code(fanout: int, depth: int) -> Tensor:
    """Row i is slot i's entry in each eigenvector of I - D^-1/2 A D^-1/2 of the tree (eq. 2.11).

    Most eigenvalues repeat, and libraries would choose different bases for them. A slight
    perturbation that differs from slot to slot makes the basis, and then the signs, ours.
    """
    size = tree_size(fanout, depth)
    child, adjacency = np.arange(1, size), np.zeros((size, size))
    adjacency[child, (child - 1) // fanout] = adjacency[(child - 1) // fanout, child] = 1
    scale = adjacency.sum(1) ** -0.5
    laplacian = np.eye(size) - scale[:, None] * adjacency * scale
    values, vectors = np.linalg.eigh(laplacian)
    weights = np.sqrt(np.arange(1, size + 1))
    for value in np.unique(values.round(8)):
        space = vectors[:, (alike := np.isclose(values, value, atol=1e-7))]
        vectors[:, alike] = space @ np.linalg.eigh(space.T * weights @ space).eigenvectors
    largest = vectors[np.abs(vectors * weights[:, None]).argmax(0), np.arange(size)]
    return torch.tensor(vectors * np.sign(largest), dtype=torch.float32)

import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import toy_graph, with_labels
from hypothesis import given
from hypothesis import strategies as st

from tagray import TagrayError, load_graph
from tagray.data.graph import NO_PART, TEST, TRAIN, VAL
from tagray.data.scipy_docs import SUBPACKAGES
from tagray.data.splits import draw_split

GRAPH = with_labels(toy_graph(120), range(20), -1)


@given(st.integers(0, 2**32 - 1), st.sampled_from(["random", "fixed"]))
def test_ratios_nest_and_are_shares_of_all_labelled_nodes(seed, kind):
    split = draw_split(GRAPH, kind, seed)
    assert [len(split.train), len(split.val), len(split.test)] == [60, 20, 20]
    assert sorted([*split.train, *split.val, *split.test]) == list(range(20, 120))
    small, large = split.at(0.1), split.at(0.3)
    assert [len(s.train) for s in (small, large, split.at(0.6), split.at("all"))] == [
        10,
        30,
        60,
        60,
    ]
    assert set(small.train) < set(large.train)
    assert (set(small.val), set(small.test)) == (set(split.val), set(split.test))


def test_random_splits_differ_by_seed_and_fixed_ones_do_not():
    assert set(draw_split(GRAPH, "random", 0).test) != set(draw_split(GRAPH, "random", 1).test)
    first, second = (draw_split(GRAPH, "fixed", seed) for seed in (0, 1))
    assert (set(first.train), set(first.test)) == (set(second.train), set(second.test))
    assert set(first.at(0.1).train) != set(second.at(0.1).train)


def test_a_split_ignores_the_order_of_the_rows():
    backwards = replace(GRAPH, ids=GRAPH.ids[::-1], labels=GRAPH.labels[::-1])
    ids = [[g.ids[n] for n in draw_split(g, "random", 3).train] for g in (GRAPH, backwards)]
    assert ids[0] == ids[1]


def test_an_own_split_takes_the_seeds_mask_and_skips_unlabelled_nodes():
    parts = np.resize([TRAIN, VAL, TEST, NO_PART], 120)
    graph = replace(GRAPH, own_splits=np.stack([parts, np.roll(parts, 1)]))
    assert sorted(draw_split(graph, "own", 0).train) == list(range(20, 120, 4))
    assert sorted(draw_split(graph, "own", 1).train) == list(range(21, 120, 4))
    with pytest.raises(TagrayError, match=r"allows 1 to 25 \(a ratio of 0.25\)"):
        draw_split(graph, "own", 0).at(0.3)
    with pytest.raises(TagrayError, match="no labelled validation node"):
        draw_split(replace(graph, own_splits=np.where(parts == VAL, TEST, parts)[None]), "own", 0)


def test_the_built_in_graph_is_real_and_hides_its_labels():
    graph = load_graph("scipy")
    assert graph.num_nodes >= 300
    assert [graph.ids.index("fft.fft"), graph.ids.index("fft.ifft")] in graph.edges.tolist()
    words = set(re.findall(r"\w+", " ".join(graph.texts).lower()))
    assert not words & SUBPACKAGES.keys()

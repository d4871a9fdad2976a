from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from helpers import cache, checkpoint, small_study, toy_graph, train_here, with_labels
from pydantic import BaseModel
from sklearn.feature_extraction.text import TfidfVectorizer

from tagray.data.graph import TextGraph
from tagray.lm.encode import Encode
from tagray.lm.generate import Generate
from tagray.stages.text import NodeStates
from tagray.stages.words import Vocabulary, WordFeatures
from tagray.store.cache import in_build_order
from tagray.sweep.plan import plan_study


def variations(value):
    """(path, copy) for each copy of `value` that differs from it in one place, however deep."""
    if isinstance(value, TextGraph):
        yield "texts", replace(value, texts=["other", *value.texts[1:]])
        yield "ids", replace(value, ids=["other", *value.ids[1:]])
        yield "edges", replace(value, edges=value.edges[1:])
        yield "edge_texts", replace(value, edge_texts=["x"] * len(value.edges))
        yield "features", replace(value, features=np.ones((value.num_nodes, 2)))
    elif is_dataclass(value):
        for field in fields(value):
            if field.name not in ("name", "role"):  # A model's location and a scaler's name.
                for path, changed in variations(getattr(value, field.name)):
                    yield f"{field.name}.{path}", replace(value, **{field.name: changed})
    elif isinstance(value, tuple):
        yield "", (*value, 0)
    elif isinstance(value, BaseModel):
        for name, old in value:
            yield name, value.model_copy(update={name: next(variations(old))[1]})
    else:
        yield "", f"{value}x" if isinstance(value, str) else (value or 0) + 1


def test_changing_any_input_of_a_stage_changes_its_key(lm):
    graph = replace(toy_graph(), features=np.ones((90, 3)))
    studies = [
        small_study("sheaformer", lm),
        small_study("sheaformer", lm, replace(graph, edge_texts=["y"] * len(graph.edges))),
        small_study("gcn", lm, graph, features=["tfidf", "given", lm]),
    ]
    stages = in_build_order(s for study in studies for s in plan_study(study).work.stages)
    assert len({type(stage) for stage in stages}) == 12
    for stage in stages:
        for path, changed in variations(stage):
            assert changed.key != stage.key, (stage.title, path)
        if task := getattr(stage, "task", None):
            for path, changed in variations(task):
                assert changed.outputs() != task.outputs(), (stage.title, path)


@pytest.mark.parametrize("part", [Encode, Generate])
def test_a_new_version_of_the_models_code_changes_the_runs(lm, part, monkeypatch):
    before = plan_study(small_study("sheaformer", lm)).manifest.run_ids
    monkeypatch.setattr(part, "version", 2)
    assert plan_study(small_study("sheaformer", lm)).manifest.run_ids != before


def test_labels_reach_no_key_of_a_label_free_stage(lm):
    def keys(graph):
        return [s.key for s in plan_study(small_study("sheaformer", lm, graph)).work.stages]

    assert keys(toy_graph()) == keys(with_labels(toy_graph(), [0, 1], [2, -1]))


def test_a_restart_forms_the_shards_that_were_left(lm, empty_cache):
    stage = NodeStates(Encode(checkpoint(lm), 16), toy_graph(300))
    shards = stage.shards(cache(), on_gpu=False)
    assert len(shards) == 5
    shards[0]()
    shards[3]()
    assert stage.shards(cache(), on_gpu=False) == [shards[1], shards[2], shards[4]]


def test_rows_come_back_in_node_order_and_a_repeated_text_is_read_once(lm, empty_cache, model_work):
    graph, task = toy_graph(150), Encode(checkpoint(lm), 16)
    graph = replace(graph, texts=[*graph.texts[:100], *graph.texts[:50]])
    cache().build([stage := NodeStates(task, graph)])
    assert len(model_work["Encode"]) == 100
    expected = task([(text,) for text in graph.texts])["mean"]
    np.testing.assert_allclose(cache()[stage]["mean"], expected, atol=1e-5)


def test_a_truncated_shard_is_computed_again(lm, empty_cache):
    stage = NodeStates(Encode(checkpoint(lm), 16), toy_graph(40))
    [shard] = stage.shards(cache(), on_gpu=False)
    shard()
    [path] = empty_cache.rglob("*.npz")
    path.write_bytes(path.read_bytes()[:-30])
    assert stage.shards(cache(), on_gpu=False) == [shard]


def test_a_stage_that_fails_leaves_nothing(empty_cache, monkeypatch):
    def half_written(stage, out, cache):
        out["words"] = np.zeros(3)
        raise KeyboardInterrupt

    monkeypatch.setattr(Vocabulary, "write", half_written)
    with pytest.raises(KeyboardInterrupt):
        cache().build([Vocabulary("words", toy_graph())])
    assert list((empty_cache / "stages").iterdir()) == []


def test_features_reuse_sheaformers_pass(lm, empty_cache, model_work):
    train_here(small_study("sheaformer", lm, toy_graph(30)))
    before = len(model_work["Encode"])
    assert train_here(small_study("mlp", lm, toy_graph(30), features=[lm]))[0].complete
    assert len(model_work["Encode"]) == before


def test_tfidf_equals_scikit_learns():
    graph = toy_graph()
    vocabulary = Vocabulary("words", graph)
    cache().build([stage := WordFeatures(graph, vocabulary, tfidf=True)])
    words, found = cache()[vocabulary]["words"].tobytes().decode().split(), cache()[stage]
    vectorizer = TfidfVectorizer(stop_words="english", sublinear_tf=True)
    expected = vectorizer.fit_transform(graph.texts).toarray()
    dense = np.zeros_like(expected)
    columns = np.array([vectorizer.vocabulary_[word] for word in words])[found["columns"]]
    dense[np.repeat(np.arange(90), np.diff(found["offsets"])), columns] = found["values"]
    np.testing.assert_allclose(dense, expected, atol=1e-6)

"""Small graphs, tiny models, and studies that train in the test's own process."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score

from tagray import Study
from tagray.data.graph import TextGraph, undirected
from tagray.data.splits import draw_split
from tagray.files import cache_root
from tagray.lm.checkpoint import Checkpoint, current_revision
from tagray.models import find_method
from tagray.report.results import Results, prune_weights
from tagray.store.cache import StageCache
from tagray.store.records import Costs, Record
from tagray.sweep.ensemble import build_ensembles
from tagray.sweep.plan import plan_study
from tagray.training.schedule import Schedule
from tagray.training.tensors import GraphTensors
from tagray.training.trial import run_trial

ROOT = Path(__file__).parents[1]
TOPICS = {
    "birds": ["wing", "feather", "nest", "beak", "egg", "flight"],
    "boats": ["hull", "sail", "anchor", "deck", "mast", "harbour"],
    "bread": ["flour", "yeast", "oven", "crust", "dough", "loaf"],
}
COMMON = ["small", "large", "old", "new", "red", "green", "quick", "slow"]
# What makes each method quick on the toy graph.
TEXT = {"epochs": 3, "head_lr": 0.02}
CASCADE = {"lm_lr": 2e-3, "lm_epochs": 2}
SMALL = {
    "sheaformer": {
        **{"stalk": 2, "channels": 8, "edge_width": 4, "fusion_width": 8, "fanout": 4},
        **{"relation_tokens": 3, "pretrain_epochs": 1, "pretrain_tokens": 4},
        **{"lr": 0.01, "batch_size": 16},
    },
    "gat": {"lr": 0.02},
    "hybrid": {"lr": 0.01, "hidden": 16, "dropout": 0.2},
    "engine": {"lr": 0.01, "hidden": 16, "batch_size": 32, "dropout": 0.2},
    "llaga": {"lr": 0.05, "batch_size": 32, "hops": 2, "fanout": 3, "epochs": 3},
    "nodeformer": {"lr": 0.02, "hidden": 16, "dropout": 0.1, "gumbel_samples": 2},
    **{name: TEXT | {"lr": 2e-3} for name in ("bert", "sbert", "deberta", "graphformers")},
    **{name: TEXT | {"lr": 1e-2} for name in ("lora", "ia3", "prompt-tuning", "lst")},
    **dict.fromkeys(("simteg", "glem"), CASCADE),
    "giant": CASCADE | {"lm_epochs": 1, "levels": 2},
    "tape": CASCADE | {"explanation_tokens": 3},
}


def toy_graph(num_nodes=90, seed=0, noise=0.0):
    """Texts and edges both hint at the label. `noise` is the share of texts on another topic."""
    random = np.random.RandomState(seed)
    labels = np.arange(num_nodes) % len(TOPICS)
    topics = np.where(random.rand(num_nodes) < noise, random.permutation(labels), labels)
    words = list(TOPICS.values())
    texts = [
        " ".join([*random.choice(words[topic], random.randint(3, 9)), *random.choice(COMMON, 3)])
        for topic in topics
    ]
    pairs = random.randint(num_nodes - 3, size=(5 * num_nodes, 2))  # The last three are isolated.
    kept = (labels[pairs[:, 0]] == labels[pairs[:, 1]]) | (random.rand(len(pairs)) < 0.05)
    ids = [f"n{node}" for node in range(num_nodes)]
    return TextGraph("toy", ids, texts, labels, tuple(TOPICS), undirected(pairs[kept]))


def frames(graph):
    ids = np.array(graph.ids)
    labels = np.array([*graph.classes, ""])[graph.labels]
    nodes = pd.DataFrame({"id": ids, "text": graph.texts, "label": labels})
    return nodes, pd.DataFrame(ids[graph.edges], columns=["source", "target"])


def write_folder(graph, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in zip(("nodes", "edges"), frames(graph), strict=True):
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


def save_tiny_model(folder, kind, chat=False, seed=0):
    """A random model of a real architecture, with a word-level tokenizer."""
    import tokenizers
    import transformers

    words = ["<unk>", "<s>", "</s>", "<user>", "<bot>", *COMMON]
    words += [word for topic, own in TOPICS.items() for word in (topic, *own)]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<user>", "<bot>"],
    )
    if chat:
        tokenizer.chat_template = "<user> {{ messages[0].content }} <bot> "
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(words), "max_position_embeddings": 640}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.08}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=64, **sizes)
    auto = transformers.AutoModel if "bert" in kind else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    auto.from_config(config).save_pretrained(folder)
    return str(folder)


def checkpoint(folder, precision="fp32"):
    return Checkpoint(folder, current_revision(folder), precision)


def small_study(model, lm, graph=None, settings=None, **fields):
    """On tiny models: `lm`, and the encoder that is saved beside it."""
    method, encoder = find_method(model), str(Path(lm).with_name("tiny-bert"))
    text = {"lms": [lm]} if method.reads.lm or method.reads.writer else {}
    grid = {"epochs": 12} | SMALL.get(model, {})
    if method.reads.features not in (None, "tfidf"):
        text["features"] = [encoder]
    if method.Config().model_dump().get("encoder"):
        grid["encoder"] = encoder
    grid |= settings or {}
    defaults = {"models": [model], "datasets": [graph or toy_graph()], "seeds": [0], "grid": grid}
    return Study(**defaults | text | fields)


def invented(study, accuracy):
    """Store records for a study without training it.

    accuracy(run) is the share of nodes that the run gets right, "failed", or None for missing.
    """
    plan = plan_study(study)
    plan.store.add_study(plan.manifest, plan.graphs)
    for trial in plan.work.trials:
        for run in trial.runs:
            if (share := accuracy(run)) == "failed":
                plan.store.add_failures([run], "Diverged <b>")
            elif share is not None:
                _invent(plan.store, trial.graph, run, share)
    return Results.of(plan.store, plan.manifest)


def _invent(store, graph, run, share):
    split, size = draw_split(graph, run.split, run.seed).at(run.ratio), len(graph.classes)
    predicted, scores = graph.labels.copy(), {}
    outputs = {part: getattr(split, part) for part in ("train", "val", "test")}
    for part in ("val", "test"):
        nodes = outputs[part]
        wrong = nodes[round(share * len(nodes)) :]
        predicted[wrong] = (predicted[wrong] + 1) % size
        pair = graph.labels[nodes], predicted[nodes]
        scores |= {f"{part}_accuracy": accuracy_score(*pair), f"{part}_loss": 1 - share}
        scores[f"{part}_macro_f1"] = f1_score(*pair, average="macro")
    outputs["probabilities"] = np.eye(size, dtype=np.float32)[predicted]
    for name in ("train_loss", "val_accuracy", "val_macro_f1"):
        outputs[f"curve.{name}"] = np.linspace(0.1, share, 5)
    times = {"seconds": 3, "inference_seconds": 0.9, "lm_seconds": 120, "stack_size": 5}
    costs = Costs(**times, device="H100", host="n1", peak_memory_mb=2048, trainable_parameters=1234)
    record = Record(spec=run, status="done", scores=scores, epochs=5, best_epoch=4, costs=costs)
    store.add_run(record, outputs, {}, {})


def needs(found, what):
    """Skip a test for want of a program, except in CI, which installs them all."""
    if not found:
        assert not os.environ.get("CI"), f"CI needs {what}"
        pytest.skip(f"needs {what}")


def cache():
    return StageCache(cache_root())


def train_here(study):
    """What a sweep does, without Ray and MLflow."""
    plan = plan_study(study)
    plan.store.add_study(plan.manifest, plan.graphs)
    pending = plan.pending()
    cache().build(pending.stages)
    for trial in pending.trials:
        list(run_trial(trial, cache(), plan.store, study.executor))
    for search in pending.searches:
        list(search.steps(cache(), plan.store))
    build_ensembles(plan.store, plan.manifest)
    prune_weights(plan.store, plan.manifest)
    return Results.of(plan.store, plan.manifest), plan.store


def opened(study, dtype=torch.float64, device="cpu", sparse=False):
    """A study's first trial, and its inputs as tensors."""
    trial = plan_study(study).work.trials[0]
    cache().build(trial.inputs.stages)
    return trial, GraphTensors(trial.inputs, cache(), torch.device(device), dtype, sparse)


def schedule(trial, seed, ratio="all"):
    graph = trial.graph
    nodes = draw_split(graph, "random", seed).at(ratio).train
    return Schedule(seed, nodes, graph.labels[nodes], graph.num_nodes, trial.config.batch_size)


def with_labels(graph, nodes, labels):
    changed = graph.labels.copy()
    changed[nodes] = labels
    return replace(graph, labels=changed)


def command(*args):
    return [sys.executable, "-m", "tagray", *map(str, args)]


def tagray(*args, status=0):
    """Run the command as a user would."""
    done = subprocess.run(command(*args), capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def is_trainer(process):
    with suppress(psutil.Error):
        return "GridPointTrainable" in " ".join(process.cmdline())


def mlflow_runs():
    """The mirrored runs and their parents, from the working folder's database."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    runs = client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )
    children = [run for run in runs if "tagray.run_id" in run.data.tags]
    parents = {run.data.tags["mlflow.parentRunId"] for run in children}
    return children, [run for run in runs if run.info.run_id in parents]


@contextmanager
def server(arguments, port=None, **environment):
    """Run Python with these arguments and a --port, by default a free one. Yield it once up."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = port or probe.getsockname()[1]
    address = ["--host=127.0.0.1", f"--port={port}"]
    process = subprocess.Popen([sys.executable, *arguments, *address], env=os.environ | environment)
    try:
        for _ in range(600):
            assert process.poll() is None
            with suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            time.sleep(0.5)
        yield port
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()

import os
from pathlib import Path

import pytest
import torch
from helpers import save_tiny_model
from hypothesis import settings

import tagray.sweep  # noqa: F401  Switches off Ray's and MLflow's reporting before any import.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """One cache for all tests, and neither the user's cluster nor their tracking server."""
    os.environ["TAGRAY_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    for name in ("RAY_ADDRESS", "TAGRAY_CLUSTER", "MLFLOW_TRACKING_URI"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAGRAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def lm(encoder):
    return save_tiny_model(Path(encoder).with_name("tiny-llama"), "llama")


@pytest.fixture(scope="session")
def chat_lm(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-chat", "gpt2", chat=True)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-bert", "bert")


@pytest.fixture
def model_work(monkeypatch):
    """The items that language models are given from now on, by task."""
    from tagray.store.shards import Shard

    done, original = {"Encode": [], "Generate": []}, Shard.__call__

    def recording(shard):
        done[type(shard.task).__name__] += shard.items
        original(shard)

    monkeypatch.setattr(Shard, "__call__", recording)
    return done


@pytest.fixture
def outside_calls(tmp_path, monkeypatch):
    """Blocks and lists what child processes, Ray's too, try to send beyond this machine."""
    log = tmp_path / "network.log"
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "network_guard"))
    monkeypatch.setenv("NETWORK_GUARD_LOG", str(log))
    for name in [name for name in os.environ if name.startswith(("RAY_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    return lambda: log.read_text().splitlines() if log.exists() else []

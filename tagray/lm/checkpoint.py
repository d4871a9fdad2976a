"""Which language model, exactly: a name or a folder, pinned to a revision and a precision."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from tagray.errors import TagrayError, refuse_download_in_job, unknown
from tagray.files import cache_root, file_hash, opens, stamps, write_bytes
from tagray.hashing import digest

Precision = Literal["fp32", "bf16", "fp16", "int8", "nf4"]

DEFAULT_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_SUGGESTIONS = (
    DEFAULT_LM,
    "meta-llama/Llama-2-7b-hf",
    SENTENCE_ENCODER,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-large",
    "intfloat/e5-large-v2",
    "google-bert/bert-base-uncased",
)
# In order of preference. torch reads the second with weights_only, which unpickles only tensors.
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_IF_MOVED = "If it has moved, start the study again with its new place, which trains nothing."
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spm.model")


@dataclass(frozen=True)
class Checkpoint:
    name: str = field(compare=False)
    """A hub id or an absolute path. Keys leave it out, so a moved folder keeps its cache."""
    revision: str
    """The hub commit, or a hash of the folder's files."""
    precision: Precision

    @property
    def label(self) -> str:
        """The name as tables show it."""
        quantised = f" ({self.precision})" if self.precision in ("int8", "nf4") else ""
        return Path(self.name).name + quantised

    @property
    def config_file(self) -> Path:
        if Path(self.name).is_absolute():
            return Path(self.name) / "config.json"
        return _hub_config(self.name, self.revision)

    @property
    def folder(self) -> Path:
        return self.config_file.parent

    @property
    def causal(self) -> bool:
        architectures = self._config().get("architectures") or []
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)

    @property
    def context_tokens(self) -> int:
        config = self._config()
        positions = config.get("max_position_embeddings") or config.get("n_positions") or 2**20
        # These number their positions from 2.
        return positions - 2 * bool(
            re.search("roberta|mpnet|camembert", config.get("model_type", ""))
        )

    @property
    def depth(self) -> int:
        """The number of transformer layers."""
        config = self._config()
        names = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        return next(config[name] for name in names if name in config)

    def _config(self) -> dict[str, Any]:
        try:
            config = json.loads(self.config_file.read_bytes())
            return (config.get("text_config") or {}) | config
        except (OSError, ValueError) as error:
            raise TagrayError(f"Cannot read {self.config_file} ({error}). {_IF_MOVED}") from None

    def fetch(self, weights: bool = True) -> None:
        """Make sure that the pinned files are on this machine."""
        if Path(self.name).is_absolute():
            if _folder_revision(self.folder) != self.revision:
                raise TagrayError(f"The model in {self.name} has changed since it was pinned.")
        else:
            for pattern in _WEIGHTS.values():
                if _lacking(self.folder, weights):
                    self._download([*_SMALL_FILES, *[pattern] * weights])
        if lacking := _lacking(self.folder, weights):
            raise TagrayError(
                f"{self.name} lacks {lacking}. Write the model and its tokenizer to a folder with "
                "transformers' save_pretrained, and name that folder."
            )
        for path in _weight_files(self.folder) * weights:
            if path.suffix == ".safetensors" and not opens(path):
                raise TagrayError(f"{path.resolve()} is cut short. Delete it, and get it again.")

    def _download(self, patterns: list[str]) -> None:
        refuse_download_in_job(f"The model {self.name}")
        try:
            hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        except hub_errors.GatedRepoError:
            raise _gated(self.name) from None
        except OSError as error:
            raise TagrayError(f"Could not download {self.name}: {error}") from None

    def weight_bytes(self) -> int:
        """About how much memory the loaded weights take, given 16-bit files."""
        stored = sum(path.stat().st_size for path in _weight_files(self.folder))
        return int(stored * {"fp32": 2, "int8": 0.6, "nf4": 0.35}.get(self.precision, 1))


def locate(name: str) -> str:
    """The hub id, or the absolute path, that a user's name for a model stands for."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if name.startswith((".", "/", "~")):
        raise TagrayError(f"The model folder {name} does not exist.")
    return {Path(known).name: known for known in _SUGGESTIONS}.get(name, name)


def current_revision(name: str) -> str:
    """The revision of a located model. A copy on this machine is used without asking the hub."""
    if Path(name).is_absolute():
        return _folder_revision(Path(name))
    return _hub_config(name, "main").parent.name


def _hub_config(name: str, revision: str) -> Path:
    try:
        cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        refuse_download_in_job(f"The model {name}")
        return Path(hub.hf_hub_download(name, "config.json", revision=revision))
    except hub_errors.GatedRepoError:
        raise _gated(name) from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        hint = f"It is not a folder, and the hub did not supply it ({reason})"
        raise unknown("model", name, _SUGGESTIONS, hint) from None


def _gated(name: str) -> TagrayError:
    return TagrayError(
        f"{name} is gated. Accept its terms at huggingface.co/{name}, then set HF_TOKEN to a token "
        "of that account, or run `hf auth login`."
    )


def _lacking(folder: Path, weights: bool) -> str | None:
    if not any((folder / name).exists() for name in _VOCABULARIES):
        return "a tokenizer"
    return "weights" if weights and not _weight_files(folder) else None


def _weight_files(folder: Path) -> list[Path]:
    """Those of the first format that is whole."""
    for name in _WEIGHTS:
        index = folder / f"{name}.index.json"
        parts = json.loads(index.read_text())["weight_map"].values() if index.exists() else [name]
        if all((folder / part).exists() for part in parts):
            return [folder / part for part in set(parts)]
    return []


def _folder_revision(folder: Path) -> str:
    if not (folder / "config.json").exists():
        raise TagrayError(f"{folder} holds no model: it has no config.json. {_IF_MOVED}")
    small = {path for pattern in _SMALL_FILES for path in folder.glob(pattern)}
    files = sorted({*small, *_weight_files(folder)})
    # Hashing a 7B model takes a while, so the result is kept until a file is touched.
    memo = cache_root() / "revisions" / digest(stamps(files))
    if not memo.exists() or len(memo.read_text()) != len(memo.name):
        write_bytes(memo, digest({path.name: file_hash(path) for path in files}).encode())
    return memo.read_text()

"""Graphs and language models of any size, for timing."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from tagray.data.graph import TextGraph, undirected

WORDS = [f"w{number}" for number in range(2000)]
_DISTINCT_TEXTS = 3000


def generated_graph(nodes: int, edges: int, classes: int, width: int = 16) -> TextGraph:
    """Degrees follow a power law, and texts, vectors and four edges in five hint at the label.

    Texts repeat, so that a language model has few to read however large the graph is.
    """
    random = np.random.RandomState(0)
    labels = np.arange(nodes) % classes
    popularity = (1 + random.permutation(nodes)) ** -0.72
    cited = random.choice(nodes, edges, p=popularity / popularity.sum())
    citing = random.randint(nodes - classes, size=edges)
    citing = np.where(random.rand(edges) < 0.8, citing + (cited - citing) % classes, citing)
    pairs = undirected(np.c_[citing, cited])

    def text(label: int) -> str:
        topical = label * 20 + random.randint(20, size=4)
        return " ".join(WORDS[word] for word in [*topical, *random.randint(len(WORDS), size=4)])

    pool = [text(place % classes) for place in range(_DISTINCT_TEXTS // classes * classes)]
    centres = random.randn(classes, width) * 2 / width**0.5
    return TextGraph(
        "generated",
        ids=[f"n{node}" for node in range(nodes)],
        texts=[pool[node % len(pool)] for node in range(nodes)],
        labels=labels,
        classes=tuple(WORDS[20 * label] for label in range(classes)),
        edges=pairs,
        edge_texts=[pool[place % 100] for place in range(len(pairs))],
        features=(centres[labels] + random.randn(nodes, width)).astype(np.float32),
    )


def write_folder(graph: TextGraph, folder: Path) -> None:
    folder.mkdir()
    ids, labels = np.array(graph.ids), np.array(graph.classes)[graph.labels]
    nodes = pd.DataFrame({"id": ids, "text": graph.texts, "label": labels})
    nodes.to_csv(folder / "nodes.csv", index=False)
    edges = pd.DataFrame(ids[graph.edges], columns=["source", "target"])
    edges = edges.assign(text=graph.edge_texts) if graph.edge_texts else edges
    edges.to_csv(folder / "edges.csv", index=False)


def long_texts(count: int, mean_tokens: int) -> list[str]:
    """Their lengths are spread as Cora's are."""
    random = np.random.RandomState(0)
    lengths = (mean_tokens * random.lognormal(-0.125, 0.5, count)).clip(4, 512).astype(int)
    return [" ".join(random.choice(WORDS, length)) for length in lengths]


def random_model(folder: Path, kind: str, width: int = 64, layers: int = 2, **sizes: int) -> str:
    """A real architecture with random weights, and a token for each of WORDS."""
    import tokenizers
    import transformers

    vocabulary = {word: place for place, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<unk>",
    ).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        kind,
        **{"vocab_size": len(vocabulary), "intermediate_size": 128, **sizes},
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 128),
        max_position_embeddings=2048,
    )
    auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)

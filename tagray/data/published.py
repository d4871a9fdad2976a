"""Each benchmark's files, in their published formats, as the values `graph_from_arrays` takes."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tagray.data.benchmarks import ARXIV_CLASSES, CITESEER_CLASSES, CORA_CLASSES, PRODUCT_CLASSES
from tagray.data.pt_file import read_attributes
from tagray.data.tables import read_bytes

Values = dict[str, Any]


def cora(path: Path) -> Values:
    values = read_attributes(path)
    names = values.get("label_name", values.get("label_names", CORA_CLASSES))
    return values | {"label_name": [str(name).replace("_", " ") for name in names]}


def citeseer(papers: Path, cites: Path) -> Values:
    lines = papers.read_bytes().decode().strip().split("\n")
    ids, texts, labels = ([line.strip() for line in lines[start::3]] for start in range(3))
    ends = pd.Index(ids).get_indexer(cites.read_text().split()).reshape(-1, 2)
    return {
        "ids": ids,
        "raw_texts": texts,
        "y": [list(CITESEER_CLASSES).index(label) for label in labels],
        "label_name": list(CITESEER_CLASSES),
        "edge_index": ends[(ends >= 0).all(axis=1)].T,  # Some cite papers that have no text.
    }


def wikics(data_file: Path, metadata_file: Path) -> Values:
    data, metadata = json.loads(data_file.read_bytes()), json.loads(metadata_file.read_bytes())
    articles, names = metadata["nodes"], metadata["labels"]
    if isinstance(names, dict):
        names = [names[str(number)] for number in range(len(names))]
    links = [(u, v) for u, targets in enumerate(data["links"]) for v in targets]
    return {
        "ids": [article["id"] for article in articles],
        "raw_texts": [f"{a['title'].replace('_', ' ')}\n{' '.join(a['tokens'])}" for a in articles],
        "y": data["labels"],
        "label_name": names,
        "edge_index": np.array(links).T,
        "x": data["features"],
        "train_mask": data["train_masks"],
        # The authors stop on one set and tune on another. Here one set does both.
        "val_mask": np.logical_or(data["val_masks"], data["stopping_masks"]),
        "test_mask": data["test_mask"],
    }


def ogbn_arxiv(archive: Path, titles_and_abstracts: Path) -> Values:
    with zipfile.ZipFile(archive) as files:

        def numbers(name: str, header: int | None = None) -> np.ndarray:
            with files.open(f"arxiv/{name}.csv.gz") as file:
                return pd.read_csv(file, header=header, compression="gzip").to_numpy()

        mapping = numbers("mapping/nodeidx2paperid", header=0)
        ids = [str(paper) for paper in mapping[mapping[:, 0].argsort(), 1]]
        values: Values = {"y": numbers("raw/node-label"), "edge_index": numbers("raw/edge").T}
        if "arxiv/raw/node-feat.csv.gz" in files.namelist():
            values["x"] = numbers("raw/node-feat")
        for part, name in (("train", "train"), ("val", "valid"), ("test", "test")):
            values[f"{part}_mask"] = np.isin(np.arange(len(ids)), numbers(f"split/time/{name}"))

    # Rows are joined on the id, which skips the junk ones. A row may follow NUL padding.
    lines = read_bytes(titles_and_abstracts).decode(errors="replace").split("\n")
    rows = (line.rpartition("\0")[2].partition("\t") for line in lines)
    texts = {paper: text.replace("\t", "\n") for paper, _, text in rows}
    return values | {
        "ids": ids,
        "raw_texts": [texts[paper] for paper in ids],
        "label_name": list(ARXIV_CLASSES),
    }


def arxiv_2023(graph: Path, papers: Path) -> Values:
    texts = _texts(papers, "title", "abstract")
    return read_attributes(graph) | {"raw_texts": texts, "label_name": list(ARXIV_CLASSES)}


def ogbn_products(graph: Path, products: Path) -> Values:
    return read_attributes(graph) | {
        "ids": pd.read_csv(products, usecols=["uid"], dtype=str)["uid"].tolist(),
        "raw_texts": _texts(products, "title", "content"),
        "label_name": PRODUCT_CLASSES,
    }


def _texts(path: Path, title: str, body: str) -> list[str]:
    table = pd.read_csv(path, usecols=[title, body], dtype=str, keep_default_na=False)
    return (table[title] + "\n" + table[body]).tolist()


READERS: dict[str, Callable[..., Values]] = {
    "cora": cora,
    "citeseer": citeseer,
    "wikics": wikics,
    "ogbn-arxiv": ogbn_arxiv,
    "arxiv-2023": arxiv_2023,
    "ogbn-products": ogbn_products,
}

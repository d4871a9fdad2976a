"""Sparse word features."""

from dataclasses import dataclass

import numpy as np

from tagray.data.graph import TextGraph
from tagray.errors import TagrayError
from tagray.stages.fitted import Fitted
from tagray.store.cache import Stage, StageCache, StageFolder


@dataclass(frozen=True, eq=False)
class Vocabulary(Fitted):
    """The `size` words that stand in most texts, less English stop words, and their weights."""

    title = "vocabulary"

    graph: TextGraph
    size: int = 5000

    def write(self, out: StageFolder, cache: StageCache) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        vectorizer = TfidfVectorizer(stop_words="english")
        try:
            vectorizer.fit(self.graph.texts)
        except ValueError:
            raise TagrayError(
                f"The texts of {self.graph.name} hold no words. Check the text column, or name "
                "other --features."
            ) from None
        common = np.argsort(vectorizer.idf_, kind="stable")[: self.size]
        words = "\n".join(vectorizer.get_feature_names_out()[common])
        out["words"] = np.frombuffer(words.encode(), dtype=np.uint8)
        out["idf"] = vectorizer.idf_[common].astype(np.float32)


@dataclass(frozen=True, eq=False)
class WordFeatures(Stage):
    """Rows of length 1 in CSR form: sublinear TF-IDF, or else each word's presence."""

    title = "word features"

    graph: TextGraph
    vocabulary: Stage
    tfidf: bool

    def write(self, out: StageFolder, cache: StageCache) -> None:
        from sklearn.feature_extraction.text import CountVectorizer
        from sklearn.preprocessing import normalize

        vocabulary = cache[self.vocabulary]
        words = vocabulary["words"].tobytes().decode().split("\n")
        counter = CountVectorizer(vocabulary=words, binary=not self.tfidf, dtype=np.float32)
        x = counter.transform(self.graph.texts)
        if self.tfidf:
            x.data = (1 + np.log(x.data)) * vocabulary["idf"][x.indices]
        x = normalize(x)
        out["offsets"], out["columns"] = x.indptr.astype(np.int64), x.indices.astype(np.int64)
        out["values"], out["width"] = x.data, np.array([len(words)])

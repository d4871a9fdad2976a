"""The six public benchmarks: where they are published, and what their parts are called."""

from collections.abc import Mapping
from typing import NamedTuple

from tagray.data.graph import SplitKind


class Source(NamedTuple):
    url: str
    sha256: str | None = None

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


class Benchmark(NamedTuple):
    num_nodes: int
    """Checked after reading. Published counts of edges and classes disagree with the files."""
    node_kind: str
    edge_kind: str
    default_split: SplitKind
    sources: list[Source]
    class_names: Mapping[str, str] | None = None
    """By label, where the labels are codes."""


_TAPE = "https://raw.githubusercontent.com/XiaoxinHe/TAPE"
_CITESEER = f"{_TAPE}/331e61664be928847af439b27de661eb8f182205/dataset/CiteSeer-Orig"
_TAPE_DATA = f"{_TAPE}/26f1e43b6aa9de39a8f68ab79d1f2b607d8baf01/dataset"
_WIKICS = "https://github.com/pmernyei/wiki-cs-dataset/raw/master/dataset"
_OGB = "https://snap.stanford.edu/ogb/data"

CITESEER_CLASSES = {
    "AI": "artificial intelligence",
    "Agents": "agents",
    "DB": "databases",
    "HCI": "human-computer interaction",
    "IR": "information retrieval",
    "ML": "machine learning",
}
# The lists below are in the order of the files' class numbers.
CORA_CLASSES = (
    *("Rule Learning", "Neural Networks", "Case Based", "Genetic Algorithms", "Theory"),
    *("Reinforcement Learning", "Probabilistic Methods"),
)
ARXIV_CLASSES = {
    "cs.NA": "Numerical Analysis",
    "cs.MM": "Multimedia",
    "cs.LO": "Logic in Computer Science",
    "cs.CY": "Computers and Society",
    "cs.CR": "Cryptography and Security",
    "cs.DC": "Distributed, Parallel, and Cluster Computing",
    "cs.HC": "Human-Computer Interaction",
    "cs.CE": "Computational Engineering, Finance, and Science",
    "cs.NI": "Networking and Internet Architecture",
    "cs.CC": "Computational Complexity",
    "cs.AI": "Artificial Intelligence",
    "cs.MA": "Multiagent Systems",
    "cs.GL": "General Literature",
    "cs.NE": "Neural and Evolutionary Computing",
    "cs.SC": "Symbolic Computation",
    "cs.AR": "Hardware Architecture",
    "cs.CV": "Computer Vision and Pattern Recognition",
    "cs.GR": "Graphics",
    "cs.ET": "Emerging Technologies",
    "cs.SY": "Systems and Control",
    "cs.CG": "Computational Geometry",
    "cs.OH": "Other Computer Science",
    "cs.PL": "Programming Languages",
    "cs.SE": "Software Engineering",
    "cs.LG": "Machine Learning",
    "cs.SD": "Sound",
    "cs.SI": "Social and Information Networks",
    "cs.RO": "Robotics",
    "cs.IT": "Information Theory",
    "cs.PF": "Performance",
    "cs.CL": "Computation and Language",
    "cs.IR": "Information Retrieval",
    "cs.MS": "Mathematical Software",
    "cs.FL": "Formal Languages and Automata Theory",
    "cs.DS": "Data Structures and Algorithms",
    "cs.OS": "Operating Systems",
    "cs.GT": "Computer Science and Game Theory",
    "cs.DB": "Databases",
    "cs.DL": "Digital Libraries",
    "cs.DM": "Discrete Mathematics",
}
PRODUCT_CLASSES = (
    *("Home & Kitchen", "Health & Personal Care", "Beauty", "Sports & Outdoors", "Books"),
    *("Patio, Lawn & Garden", "Toys & Games", "CDs & Vinyl", "Cell Phones & Accessories"),
    *("Grocery & Gourmet Food", "Arts, Crafts & Sewing", "Clothing, Shoes & Jewelry"),
    *("Electronics", "Movies & TV", "Software", "Video Games", "Automotive", "Pet Supplies"),
    *("Office Products", "Industrial & Scientific", "Musical Instruments"),
    *("Tools & Home Improvement", "Magazine Subscriptions", "Baby Products", "No Category"),
    *("Appliances", "Kitchen & Dining", "Collectibles & Fine Art", "All Beauty", "Luxury Beauty"),
    *("Amazon Fashion", "Computers", "All Electronics", "Purchase Circles"),
    *("MP3 Players & Accessories", "Gift Cards", "Office & School Supplies", "Home Improvement"),
    *("Camera & Photo", "GPS & Navigation", "Digital Music", "Car Electronics", "Baby"),
    *("Kindle Store", "Buy a Kindle", "Furniture & Décor", "#508510"),
)

BENCHMARKS = {
    "cora": Benchmark(
        2_708,
        "paper",
        "cites",
        "random",
        [Source("https://huggingface.co/datasets/xxwu/LLMNodeBed/resolve/main/cora.pt")],
    ),
    "citeseer": Benchmark(
        3_186,
        "paper",
        "cites",
        "random",
        [
            Source(
                f"{_CITESEER}/citeseer_texts.txt",
                "9070723640766aaa09875ce72397a4325feecac968ed9fb44152820b651f1f17",
            ),
            Source(
                f"{_CITESEER}/citeseer.cites",
                "cd9730630eaaa745058c2cd2cce6b9afb79ca71278a479aebec55f4cf5eb7f30",
            ),
        ],
        CITESEER_CLASSES,
    ),
    "wikics": Benchmark(
        11_701,
        "article",
        "links to",
        "random",
        [Source(f"{_WIKICS}/data.json"), Source(f"{_WIKICS}/metadata.json")],
    ),
    "ogbn-arxiv": Benchmark(
        169_343,
        "paper",
        "cites",
        "own",
        [
            Source(f"{_OGB}/nodeproppred/arxiv.zip"),
            Source(f"{_OGB}/misc/ogbn_arxiv/titleabs.tsv.gz"),
        ],
        ARXIV_CLASSES,
    ),
    "arxiv-2023": Benchmark(
        46_198,
        "paper",
        "cites",
        "random",
        [
            Source(f"{_TAPE_DATA}/arxiv_2023/graph.pt"),
            Source(f"{_TAPE_DATA}/arxiv_2023_orig/paper_info.csv"),
        ],
        ARXIV_CLASSES,
    ),
    "ogbn-products": Benchmark(
        54_025,
        "product",
        "is bought with",
        "own",
        [
            Source(f"{_TAPE_DATA}/ogbn_products/ogbn-products_subset.pt"),
            Source(f"{_TAPE_DATA}/ogbn_products_orig/ogbn-products_subset.csv"),
        ],
    ),
}

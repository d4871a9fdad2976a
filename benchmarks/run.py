"""Times tagray beside the best alternative, checks that their results agree, and prints the ratios.

    python benchmarks/run.py --cora cora            # every row
    python benchmarks/run.py --toy encoding llaga   # two rows, in seconds

Without a GPU, the GPU rows run at toy size, where their ratios mean nothing.
"""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import joblib
from harness import Setting, located

from tagray.devices import default_device, device_name

# Each row's function, and whether its target is for a GPU.
ROWS = {
    "gpu-gcn": ("training.gcn_grid", True),
    "gpu-wikics": ("training.wikics_grids", True),
    "gpu-sheaformer": ("training.wide_sheaformer_grid", True),
    "encoding": ("language.encoding", True),
    "relations": ("language.relations", True),
    "llaga": ("fine_tuning.llaga", False),
    "fine-tuning": ("fine_tuning.classifier", False),
    "cpu-sheaformer": ("training.sheaformer_grid", False),
    "cpu-gcn": ("commands.gcn_grid", False),  # This and the next need Ray and MLflow.
    "short-runs": ("commands.short_runs", False),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Of {', '.join(ROWS)}.")
    parser.add_argument("--cora", default="cora", help="Cora's name or path.")
    parser.add_argument("--toy", action="store_true", help="Tiny graphs and random models.")
    parser.add_argument(
        "--baseline-share",
        type=float,
        default=1,
        help="Time the slowest baselines on this share of their seeds or texts, and scale up.",
    )
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    cora = located(args.cora)

    device, all_agree = default_device(), True
    print(f"{device_name(device)}, {joblib.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        for name in dict.fromkeys(args.rows or ROWS):
            location, is_for_gpu = ROWS[name]
            module, function = location.split(".")
            toy = args.toy or (is_for_gpu and device.type != "cuda")
            setting = Setting(Path(scratch, name), cora, toy, args.baseline_share)
            setting.folder.mkdir()
            for row in getattr(import_module(module), function)(setting):
                print(f"{name:15} {row.line(toy)}", flush=True)
                all_agree &= row.agreement.holds
    sys.exit(not all_agree)


if __name__ == "__main__":
    main()

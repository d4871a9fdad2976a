"""What this process computes on."""

import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def native_precision() -> Literal["fp32", "bf16", "fp16"]:
    """The precision that suits the device. CPUs generate more slowly in bf16, or emulate it."""
    if not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def compute_dtype(precision: str) -> torch.dtype:
    """Quantised weights are multiplied in the device's own precision."""
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    return dtypes.get(precision) or dtypes[native_precision()]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
        "can't allocate memory" in str(error)
    )


class PeakMemory:
    """The most memory held from now on: torch's on a GPU, or else the whole process's."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            with suppress(OSError):  # Only Linux can forget the peak of a worker's earlier runs.
                Path("/proc/self/clear_refs").write_text("5")

    def megabytes(self) -> float:
        if self.on_gpu:
            return torch.cuda.max_memory_allocated() / 2**20
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / (2**20 if sys.platform == "darwin" else 2**10)

"""What this process computes on."""

import ctypes
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
SHARE_FOR_WEIGHTS = 0.8
"""Of a GPU's memory. A larger model is spread over several."""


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


def free_bytes(device: torch.device) -> int:
    """On a GPU, with what torch has reserved and does not use."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def keep_freed_memory() -> None:
    """glibc would hand each large tensor back to the kernel, and fault its pages in again."""
    with suppress(AttributeError):  # Other C libraries have no mallopt.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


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
            with suppress(OSError):  # Forgets the peak of a worker's earlier runs.
                Path("/proc/self/clear_refs").write_text("5")

    def megabytes(self) -> float:
        if self.on_gpu:
            return torch.cuda.max_memory_allocated() / 2**20
        return host_peak_mb()


def host_peak_mb() -> float:
    """getrusage would include the peak of the process that started this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10

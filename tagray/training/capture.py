"""Replaying a function of fixed shapes as a CUDA graph."""

from collections.abc import Hashable
from functools import partial
from typing import Any
from weakref import proxy

import torch
from torch import Tensor

_WARM_UP_CALLS = 3


class Captured:
    """Wraps method(constants, *tensors), and captures it anew when the shapes change.

    The method may not read a tensor's values on the host. Its warm-up calls are real ones, and
    capturing runs nothing, so an optimiser step is still taken exactly once a call.
    """

    def __init__(self, method: Any, enabled: bool) -> None:
        # Weakly, or the owner and its GPU memory would wait for the garbage collector.
        self.function, self.enabled = partial(method.__func__, proxy(method.__self__)), enabled
        self.shapes: Hashable = None
        self.calls = 0
        self.captured: tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor] | None = None
        if self.enabled:
            self.stream = torch.cuda.Stream()

    def __call__(self, constants: Hashable, *tensors: Tensor) -> Tensor:
        if not self.enabled:
            return self.function(constants, *tensors)
        shapes = (constants, *(tensor.shape for tensor in tensors))
        if shapes != self.shapes:  # Shapes only grow, so the old graph and its memory can go.
            self.shapes, self.calls, self.captured = shapes, 0, None
        self.calls += 1
        if self.calls <= _WARM_UP_CALLS:
            return self._warm_up(constants, tensors)
        if self.captured is None:
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                output = self.function(constants, *inputs)
            self.captured = graph, inputs, output
        graph, inputs, output = self.captured
        for slot, tensor in zip(inputs, tensors, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return output.clone()

    def _warm_up(self, constants: Hashable, tensors: tuple[Tensor, ...]) -> Tensor:
        # On the stream that will capture, so that libraries set up their workspaces for it now.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            output = self.function(constants, *tensors)
        torch.cuda.current_stream().wait_stream(self.stream)
        return output

"""CUDA graphs, which replace hundreds of small kernel launches with one."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor


def capture_graph[T](
    function: Callable[[], T], stream: torch.cuda.Stream, shared: torch.cuda.CUDAGraph | None = None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Return the graph of `function`, and its result, whose tensors each replay overwrites.

    `function` is called twice. The graph reuses the memory pool of `shared`.
    """
    with torch.cuda.device(stream.device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()  # Compilation and cuBLAS's initialisation cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=shared.pool() if shared else None, stream=stream):
            return graph, function()


class CudaGraphRunner:
    """Runs `function` on CPU tensors, whose rows have `input_shapes`, and returns a CPU tensor.

    The constructor captures a graph for each of `batch_sizes`. The graphs share a memory pool and
    buffers, so calls must not overlap.
    """

    @torch.inference_mode()
    def __init__(
        self,
        function: Callable[..., Tensor],
        input_shapes: Sequence[tuple[int, ...]],
        device: torch.device,
        batch_sizes: list[int],
    ) -> None:
        self._device, stream = device, torch.cuda.Stream(device)
        shapes = [(max(batch_sizes), *shape) for shape in input_shapes]
        self._pinned_inputs = [torch.zeros(shape, pin_memory=True) for shape in shapes]
        self._device_inputs = [pinned.to(device) for pinned in self._pinned_inputs]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        graph = None
        # Capture the largest graph first, so that smaller graphs reuse its pooled memory.
        for batch_size in sorted(batch_sizes, reverse=True):
            inputs = [device_input[:batch_size] for device_input in self._device_inputs]
            graph, outputs = capture_graph(partial(function, *inputs), stream, graph)
            self._graphs[batch_size] = graph, outputs

    def __call__(self, *inputs: Tensor) -> Tensor:
        batch_size = len(inputs[0])
        graph, outputs = self._graphs[batch_size]
        with torch.cuda.device(self._device):
            for source, pinned, device_input in zip(
                inputs, self._pinned_inputs, self._device_inputs, strict=True
            ):
                device_input[:batch_size].copy_(
                    pinned[:batch_size].copy_(source), non_blocking=True
                )
            graph.replay()
            return outputs.cpu()

"""A function of fixed shapes, launched as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray

Output = TypeVar("Output")


class Graph(Generic[Output]):
    """It keeps `inputs` as its buffers, and runs once on them to capture the graph.

    On any other device the function is just called.
    """

    def __init__(self, function: Callable[..., Output], inputs: Sequence[torch.Tensor]) -> None:
        self._function, self._inputs = function, inputs
        self._graph: torch.cuda.CUDAGraph | None = None
        if inputs[0].is_cuda:
            self._capture()

    def __call__(self, *arrays: NDArray[Any]) -> Output:
        """The output is valid until the next call."""
        for tensor, array in zip(self._inputs, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array))
        if self._graph is None:
            return self._function(*self._inputs)
        self._graph.replay()
        return self._output

    def _capture(self) -> None:
        with torch.cuda.device(self._inputs[0].device):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # libraries set themselves up, which cannot be captured
                self._function(*self._inputs)
            torch.cuda.current_stream().wait_stream(side)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                self._output = self._function(*self._inputs)

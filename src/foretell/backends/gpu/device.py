"""The GPU: its buffers, its pipelines and its faults. Nothing else here touches `wgpu`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native import extras, ffi, lib

from foretell.backends.gpu import shaders
from foretell.backends.gpu.sizes import round_up
from foretell.core.errors import ForetellError, UnavailableError, explained

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")  # the best first
_MEMORY_PERCENT = 95  # past which an allocation fails, where a driver would page or lose the device
_set_pipeline = lib.wgpuComputePassEncoderSetPipeline
_set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
_dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups

Bound = tuple[Any, Any, str, int, str]  # a dispatch's pipeline and group, as handles, and its grid


class Buffer:
    """It starts as zeros."""

    def __init__(self, device: "Device", size: int, usage: str = "STORAGE|COPY_SRC") -> None:
        self._device, self._usage = device, usage
        self.size = round_up(max(size, 16), 16)
        if self.size > device.largest_buffer:
            raise MemoryError(f"{device.name} has no buffers of {size / 1e6:.0f} MB")
        self.raw = device.raw.create_buffer(size=self.size, usage=f"{usage}|COPY_DST")

    def write(self, data: Any, offset: int = 0) -> None:
        self._device.raw.queue.write_buffer(self.raw, offset, data)

    def read(self, offset: int, size: int) -> Any:
        """It waits for all that has been submitted."""
        with self._device.in_use():
            if self._usage != "MAP_READ":
                return self._device.raw.queue.read_buffer(self.raw, offset, size)
            self.raw.map_sync("READ_NOSYNC", offset, size)  # "READ" would submit once more
            data = self.raw.read_mapped()
            self.raw.unmap()
        return data

    def grow(self, size: int) -> None:
        """Keeps its contents. Each dispatch that uses it must then be bound again."""
        if size > self.size:
            larger = Buffer(self._device, size)
            self._device.submit(copies=[(self, larger, self.size)])
            self._device.wait()
            self.raw.destroy()
            self.raw, self.size = larger.raw, larger.size
            self._device.growths += 1


class Grid(NamedTuple):
    """Of workgroups. A pass gives the counts that are named."""

    across: str
    down: int = 1
    deep: str = "one"


class Dispatch:
    """A pipeline with its settings and buffers, of which it takes those that its shader names."""

    def __init__(
        self, device: "Device", shader: str, variant: Any, settings: Any, buffers: Any, grid: Grid
    ) -> None:
        self._device, self.grid = device, grid
        self.pipeline, names = device.pipeline(shader, variant, settings)
        data = shaders.packed(settings)
        named = {"settings": Buffer(device, len(data)), **buffers}
        named["settings"].write(data)
        self._buffers = [named[name] for name in names]

    def bind(self) -> Bound:
        """Valid until it is bound again."""
        raws = [buffer.raw for buffer in self._buffers]
        self.group = self._device.raw.create_bind_group(
            layout=self.pipeline.get_bind_group_layout(0),
            entries=[{"binding": index, "resource": raw} for index, raw in enumerate(raws)],
        )
        return self.pipeline._internal, self.group._internal, *self.grid


class Device:
    def __init__(self, adapter: Any) -> None:
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self.has_own_memory = adapter.info["adapter_type"] == "DiscreteGPU"
        self.name: str = adapter.info["device"]
        with explained(f"cannot open {self.name}"):
            self.raw = adapter.request_device_sync()
        limits, kinds = self.raw.limits, ("max-buffer-size", "max-storage-buffer-binding-size")
        self.largest_buffer: int = min(2**31, *map(limits.get, kinds)) // 16 * 16
        self._pipelines: dict[str, tuple[Any, list[str]]] = {}
        self._process, self.growths = os.getpid(), 0  # of any buffer

    def pipeline(self, name: str, variant: Mapping[str, Any], settings: Iterable[str]) -> Any:
        """With the names of its buffers."""
        if (key := f"{name}{variant}{[*settings]}") not in self._pipelines:
            code = shaders.source(name, variant, settings)
            stage = {"module": self.raw.create_shader_module(code=code)}
            pipeline = self.raw.create_compute_pipeline(layout="auto", compute=stage)
            self._pipelines[key] = pipeline, re.findall(r"var<storage.*> (\w+):", code)
        return self._pipelines[key]

    def submit(self, work: Sequence[Bound] = (), counts: Any = None, copies: Any = ()) -> None:
        """The dispatches in order, and then the copies: each a source, a destination and bytes."""
        encoder = self.raw.create_command_encoder()
        recording = encoder.begin_compute_pass()
        # wgpu's wrappers around these three calls would double the host's time for a pass. They
        # only record, and `finish` reports any error.
        handle, no_offsets = recording._internal, ffi.NULL
        for pipeline, group, across, down, deep in work:
            if counts[across]:
                _set_pipeline(handle, pipeline)
                _set_bind_group(handle, 0, group, 0, no_offsets)
                _dispatch(handle, counts[across], down, counts[deep])
        recording.end()
        for source, destination, size in copies:
            encoder.copy_buffer_to_buffer(source.raw, 0, destination.raw, 0, size)
        self.raw.queue.submit([encoder.finish()])

    def wait(self) -> None:
        """Until all that was written and submitted is done, which frees the memory it held."""
        self.submit()
        self.raw.queue.on_submitted_work_done_sync()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Turns its faults, which wgpu tells apart only in words, into the engine's errors."""
        if os.getpid() != self._process:
            raise UnavailableError("a forked process cannot use its parent's GPU")
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            words = " ".join(str(error).lower().split())
            if "lost" in words:
                best_device.cache_clear()
                problem = f"the GPU, {self.name}, was lost or reset; load the model again"
                raise UnavailableError(problem) from error
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in words:
                raise MemoryError(f"{self.name} has no more memory") from error
            raise


def adapters() -> list[Any]:
    """The best first."""
    with suppress(RuntimeError):  # the program has used wgpu already
        extras.set_instance_extras(["Primary"], budget_for_device_creation=_MEMORY_PERCENT)
    found = wgpu.gpu.enumerate_adapters_sync()
    return sorted(found, key=lambda each: _KINDS.index(each.info["adapter_type"]))


@cache
def best_device() -> Device:
    """One for the process, so that all its models share the compiled pipelines."""
    if not (found := adapters()):
        raise ForetellError('device is "gpu", but no GPU with a working driver was found')
    return Device(found[0])

"""The GPU back end on random weights in Q4_K. It downloads nothing.

A software driver gets a small model, since its timings say nothing but for the host's.
"""

import importlib.util
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from statistics import median
from unittest import mock

from benchmarks import shapes
from benchmarks.page import Table
from foretell.backends.gpu.device import Buffer, Device, best_device
from foretell.backends.gpu.model import GpuModel
from foretell.backends.gpu.weights import Weights
from foretell.backends.layers import ALL_LAYERS
from foretell.backends.native.model import new_processor
from foretell.core.protocols import Model, Step
from foretell.core.tree import Tree

ROWS = (1, 2, 4, 8, 16, 32, 64)
PROMPT = 512  # tokens
COPIES = 8


def timings(flags: Namespace) -> Iterator[Table]:
    device = best_device()
    name = "A small one of 24 layers" if device.is_software else "Llama-3.1-8B"
    for what, figure in _figures(device, name, flags.repeats or 9):
        print(f"{what}: {figure}")
        yield Table("gpu", [{"What": what, "Figure": figure}], f"{name}.", machine=device.name)


def _figures(device: Device, name: str, repeats: int) -> Iterator[tuple[str, str]]:
    description = shapes.describe(name)
    layers = range(len(description.layers))
    weights = Weights(name, device, description, shapes.RandomSource(), layers, None)
    model = GpuModel(weights, layers, new_processor())
    yield "The same bits alone, in a chain and in a tree", "yes" if _same_bits(model) else "NO"
    yield "Dispatches", f"{len(model.assembly.dispatches)}, for {len(layers)} layers"
    yield "The host's time for a pass", f"{1000 * _host_seconds(model, 5 * repeats):.2f} ms"
    if device.is_software:
        return
    own, other = _passes(model, repeats), _on_torch(name)
    theirs = _passes(other, repeats) if other else {}
    bandwidth = _bandwidth(device)
    share = model.weight_bytes / own["A pass of 1"] / bandwidth
    yield "One row, of the bandwidth", f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s"
    for what, seconds in own.items():
        beside = f"; torch in bf16 {1000 * theirs[what]:.1f} ms" if theirs else ""
        yield what, f"{1000 * seconds:.1f} ms, {seconds / own['A pass of 1']:.2f}x{beside}"


def _same_bits(model: GpuModel) -> bool:
    model.check_rows()
    cache, tokens, alone = shapes.prompted(model, 40), shapes.tokens(12, 900), b""
    together = model.forward([Step(cache.fork(40), Tree.chain(tokens), 12)])[0].values
    for token in tokens:
        alone += model.forward([Step(cache, Tree.chain([token]), 1)])[0].values.tobytes()
        cache.keep([0])
    return alone == together.tobytes()


def _host_seconds(model: GpuModel, repeats: int) -> float:
    """All but the wait for the device."""
    cache, read, waits = shapes.prompted(model), Buffer.read, []

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        data = read(*arguments)
        waits.append(time.perf_counter() - start)
        return data

    with mock.patch.object(Buffer, "read", timed):
        run = partial(shapes.run_tree, model, cache, 1)
        return median(shapes.seconds_of(run) - waits[-1] for _ in range(repeats))


def _passes(model: Model, repeats: int) -> dict[str, float]:
    cache, actions = shapes.prompted(model), {}
    for rows in ROWS:
        actions[f"A pass of {rows}"] = partial(shapes.run_tree, model, cache, rows)
    actions[f"A prompt of {PROMPT}"] = partial(shapes.prompted, model, PROMPT)
    return {what: shapes.median_seconds(action, repeats) for what, action in actions.items()}


def _bandwidth(device: Device) -> float:
    """A copy reads and writes each byte."""
    size = min(device.largest_buffer, 1 << 29)
    source, destination = Buffer(device, size), Buffer(device, size)

    def copy() -> None:
        device.submit(copies=[(source, destination, size)] * COPIES)
        device.wait()

    return 2 * COPIES * size / shapes.median_seconds(copy)


def _on_torch(name: str) -> Model | None:
    if not importlib.util.find_spec("torch"):
        return None
    import torch
    import transformers

    from foretell.backends.torch.model import TorchModel

    if not (place := torch.accelerator.current_accelerator(check_available=True)):
        return None
    config = transformers.AutoConfig.for_model(**shapes.CONFIGS[name])
    with torch.device(place):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return TorchModel(module.eval(), name, ALL_LAYERS, None)

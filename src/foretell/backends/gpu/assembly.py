"""A description and its weights, made into the dispatches of a pass.

A layer is eight: for its mixer, the residual, a product, two of the mixer's own and a product; for
its feed-forward block or its experts, the residual and two products.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from foretell.architectures import description as parts
from foretell.architectures.description import Attention, DeltaNet, Mixture, Norm
from foretell.architectures.rope import Rope
from foretell.backends.gpu import sizes
from foretell.backends.gpu.device import Buffer, Dispatch, Grid
from foretell.backends.gpu.layouts import padded
from foretell.backends.gpu.plan import MOST_SPANS
from foretell.backends.gpu.pools import Pools
from foretell.backends.gpu.sizes import BUCKETS, MOST_ROWS, NONE, THREADS, round_up
from foretell.backends.gpu.weights import Matrix, Weights, experts_of
from foretell.core.sampling import Floats

Settings = dict[str, Any]  # of a dispatch. A norm or an array is given as its place

SUMMARY_BYTES = 24 * BUCKETS  # for each row
_MOST_SCORED = 112  # rows of one submission: the largest tree, and one for each request of a batch


class Assembly:
    """Of the given layers. It has its own activations, and the pools for its caches."""

    def __init__(self, weights: Weights, layers: Sequence[int]) -> None:
        self._weights, self._device, description = weights, weights.device, weights.description
        self.dispatches: list[Dispatch] = []
        self.pools = Pools(self._device)
        self.rotations = np.zeros((3, 0), np.float32)  # as `Plan` takes them
        self.pairs: dict[str, int] = {}  # for each row, by the name of that count of workgroups
        self.weight_bytes = 0  # that a pass of one row reads
        self._ropes: dict[Rope, int] = {}  # where each one's angles begin
        self._scratch: dict[tuple[str, int], Buffer] = {}
        self._hidden = description.embeddings.width
        self._width = round_up(self._hidden, 64)
        self._owed: Settings = dict.fromkeys(("terms", "weighted", "after", "scale"))
        self._outputs = self._buffer("outputs", 4 * MOST_ROWS * self._width)

        vocabulary = description.head.outputs
        self.most_scored = min(_MOST_SCORED, self._device.largest_buffer // (4 * vocabulary))
        self.logits = self._buffer("logits", self.most_scored * 4 * vocabulary)
        self.summaries = self._buffer("summaries", self.most_scored * SUMMARY_BYTES)
        self.plan = self._buffer("plan", 64 * MOST_ROWS)
        routing = 4 * sizes.MOST_EXPERTS * (1 + MOST_ROWS) + 12 * sizes.MOST_CHOICES * MOST_ROWS
        self._shared = {
            "plan": self.plan,
            "residual": self._buffer("residual", 4 * MOST_ROWS * self._width),
            "routing": self._buffer("routing", routing),
        }

        variant = {"layouts": weights.embeddings.layouts}
        for buffer, first, count in weights.embeddings.shards:
            own = {"scale": description.embeddings.scale, "stride": self._width // 4}
            own |= {"first": first, "held": count}
            self._add("embedding", variant, own, {"weights": buffer}, "rows")
        for layer in (description.layers[index] for index in layers):
            assert isinstance(layer.mixer, Attention | DeltaNet)
            assert layer.feed_forward
            self._mixer(layer.mixer)
            self._feed_forward(layer.feed_forward)
        normed = self._residual(description.norm, "scored")
        settings = {"scale": description.logit_scale, "cap": description.logit_cap}
        self._product(weights.head, normed, self.logits, "scored tiles", **settings)
        buffers = {"logits": self.logits, "summaries": self.summaries}
        self._add("summary", {}, {"count": vocabulary}, buffers, "scored", BUCKETS // THREADS)

    def _mixer(self, mixer: Attention | DeltaNet) -> None:
        inputs, output = self._weights.blocks[mixer]
        projected = self._buffer("projected", 4 * MOST_ROWS * inputs.outputs)
        self._product(inputs, self._residual(mixer.before), projected)
        mixed = self._inputs("mixed", output.inputs, mixer.output.inputs)
        settings = {"stride": inputs.outputs, "next_width": output.inputs}  # of a row of each
        buffers = {"projected": projected, "next": mixed}
        if isinstance(mixer, Attention):
            self._attention(mixer, settings, buffers)
        else:
            self._delta_net(mixer, settings, buffers)
        self._product(output, mixed, self._owe(mixer, 1), next_width=self._width)

    def _attention(self, mixer: Attention, settings: Settings, buffers: Settings) -> None:
        width = round_up(mixer.head_dim, 32)
        tasks = mixer.kv_heads * -(-mixer.heads // mixer.kv_heads // 4)
        settings |= {
            "heads": mixer.heads,
            "kv_heads": mixer.kv_heads,
            "dim": mixer.head_dim,
            "width": width,  # of a head with its padding
            "gated": mixer.gate == "each_value",
            "window": min(mixer.window or NONE, NONE),
            "scale": mixer.score_scale,
            "cap": mixer.score_cap,
            "rotated": mixer.rope and len(mixer.rope.frequencies),  # pairs
            "angles": mixer.rope and self._angles(mixer.rope),  # words into a row's
            "query_norm": self._norm(mixer.query_norm),
            "key_norm": self._norm(mixer.key_norm),
            "growth": mixer.growth,
            "growth_period": mixer.growth_period,
        }
        buffers["cache"] = self.pools.keys.add_layer(4 * mixer.kv_heads * width)
        buffers["spans"] = self._buffer("spans", 16 * MOST_SPANS * tasks * (2 + width))
        self._add("attention", {}, settings | {"finishes": False}, buffers, "rows", tasks, "spans")
        self._add("attention", {}, settings | {"finishes": True}, buffers, "rows", tasks)

    def _delta_net(self, mixer: DeltaNet, settings: Settings, buffers: Settings) -> None:
        vectors, (channels, _, taps) = self._weights.vectors, mixer.convolution.shape
        heads, width = mixer.decay_rates.shape[0], round_up(mixer.norm.size, 32)
        recorded = channels + 2 * heads
        variant = {"taps": taps, "quads": -(-mixer.key_dim // (THREADS // width * 4))}
        settings |= {
            "order": np.array(mixer.order or range(settings["stride"])),  # where each value lies
            "recorded": recorded,  # the channels, and then the strengths and the decays
            "key_heads": mixer.key_heads,
            "key_dim": mixer.key_dim,
            "heads": heads,
            "dim": mixer.norm.size,
            "width": width,
            "tiled": mixer.tiled,
            "convolution": vectors[mixer.convolution].reshape(channels, taps).T,
            "rates": vectors[mixer.decay_rates],
            "biases": vectors[mixer.decay_biases],
            "norm": self._norm(mixer.norm),
        }
        buffers["records"] = self.pools.records.add_layer(4 * recorded)
        buffers["states"] = self.pools.states.add_layer(16 * heads * variant["quads"] * THREADS)
        self.pools.window = max(self.pools.window, taps - 1, 1)
        storing = settings | {"walks": False}
        self._add("delta_net", variant, storing, buffers, "rows", -(-recorded // THREADS))
        self._add("delta_net", variant, settings | {"walks": True}, buffers, "walks", heads)

    def _feed_forward(self, block: parts.FeedForward | Mixture) -> None:
        inputs, output = self._weights.blocks[block]
        experts, across, routing, earlier = experts_of(block), "tiles", {}, self.weight_bytes
        if isinstance(block, Mixture):
            routing = self._routing(block)
            across = f"{routing['choices']} pairs"
            self.pairs[across] = routing["choices"]
        choices, first = routing.get("choices", 1), experts[0]
        normed = self._residual(block.before, **routing)
        inner = self._inputs("inner", output.inputs, inputs.outputs, choices)
        settings = {
            "choices": choices,
            "activation": sizes.ACTIVATIONS.index(first.activation),
            "gated": sum(part.outputs for part in first.inputs) > first.output.inputs,
        }
        self._product(inputs, normed, inner, across, next_width=output.inputs, **settings)
        self._product(output, inner, self._owe(block, choices), across, next_width=self._width)
        self.weight_bytes = earlier + (self.weight_bytes - earlier) * choices // len(experts)

    def _routing(self, block: Mixture) -> Settings:
        linears = filter(None, (block.router, block.shared_gate))
        router = padded(np.vstack([self._weights.vectors[part] for part in linears]), 64)
        return {
            "router": router.reshape(len(router), -1, 4).swapaxes(0, 1),  # [vector][logit]
            "logits": len(router),  # for each expert, and perhaps for the shared one's gate
            "experts": len(block.experts),
            "routed": block.active,
            "choices": block.active + bool(block.shared),  # for each row
            "normalize": block.normalize,
        }

    def _owe(self, block: parts.Block | Mixture, terms: int) -> Buffer:
        """Notes what the next residual dispatch must add, and returns the buffer for that."""
        self._owed = {"terms": terms, "weighted": isinstance(block, Mixture)}
        self._owed |= {"after": self._norm(block.after), "scale": block.scale}
        self._outputs = self._buffer("outputs", 4 * MOST_ROWS * terms * self._width)
        return self._outputs

    def _residual(self, before: Norm | None, across: str = "rows", **routing: Any) -> Buffer:
        """Returns the next block's inputs."""
        normed = self._inputs("normed", self._width, self._hidden)
        own = {"size": self._hidden // 4, "next_width": self._width, "before": self._norm(before)}
        settings = {**own, **self._owed, **routing, "scored": across == "scored"}
        buffers = {"outputs": self._outputs, "next": normed}
        self._add("residual", {"routes": bool(routing)}, settings, buffers, across)
        return normed

    def _product(
        self, matrix: Matrix, inputs: Buffer, outputs: Buffer, across: str = "tiles", **given: Any
    ) -> None:
        routed, activated = across in self.pairs, "activation" in given
        variant = {"layouts": matrix.layouts, "activated": activated, "routed": routed}
        usual = {"tasks": matrix.tasks, "width": matrix.inputs, "next_width": matrix.outputs}
        usual |= {"scored": across == "scored tiles", "scale": 1, "cap": 0}
        for buffer, first, count in matrix.shards:
            settings = {**usual, **given, "first": first, "held": count}  # of its tasks
            buffers = {"weights": buffer, "inputs": inputs, "next": outputs}
            down = matrix.tasks if routed else count
            self._add("product", variant, settings, buffers, across, down)
        self.weight_bytes += matrix.nbytes

    def _add(
        self, shader: str, variant: Settings, own: Settings, buffers: Settings, *grid: Any
    ) -> None:
        named = {**self._shared, **buffers}
        self.dispatches.append(Dispatch(self._device, shader, variant, own, named, Grid(*grid)))

    def _buffer(self, role: str, size: int) -> Buffer:
        """Layers share those of one role and size."""
        if (role, size) not in self._scratch:
            self._scratch[role, size] = Buffer(self._device, size)
        return self._scratch[role, size]

    def _inputs(self, role: str, width: int, filled: int, choices: int = 1) -> Buffer:
        """For a product. Only those that fill as much share one, so its padding stays zeros."""
        return self._buffer(f"{filled} {role}", MOST_ROWS * choices * 11 * width // 2)

    def _angles(self, rope: Rope) -> int:
        if rope not in self._ropes:
            self._ropes[rope] = self.rotations.shape[1]
            own = [(each, rope.scale, is_sine) for is_sine in (0, 1) for each in rope.frequencies]
            self.rotations = np.hstack([self.rotations, np.array(own, np.float32).T])
        return self._ropes[rope]

    def _norm(self, norm: Norm | None) -> Floats | None:
        """As `norm_factor` reads it."""
        if not norm:
            return None
        return np.hstack([[norm.size, norm.epsilon, 0, 0], padded(self._weights.vectors[norm], 64)])

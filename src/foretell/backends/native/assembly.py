"""A description and its weights, made into the C++ decoder."""

from collections.abc import Mapping, Sequence

from foretell.backends.native import _core
from foretell.backends.native.description import Attention, Block, FeedForward, Linear, Norm
from foretell.backends.native.rope import Rope
from foretell.backends.native.weights import Weights, pack
from foretell.checkpoints.adapter import LowRank


class Assembly:
    """Of the given layers. `terms` are LoRA terms that a pass computes beside the weights."""

    def __init__(
        self, weights: Weights, layers: Sequence[int], terms: Mapping[str, LowRank]
    ) -> None:
        self._weights = weights
        self._terms = terms
        self._layers = layers
        self._ropes: dict[Rope, _core.Rope] = {}  # equal ones share their angles in a pass
        self.weight_bytes = 0  # that a pass reads

        description = weights.description
        side = None
        if second := description.side:
            side = _core.SideInput(self._projection(second.projection), self._norm(second.norm))
        output = _core.Output(
            self._norm(description.norm),
            self._projection(description.head),
            description.logit_scale,
            description.logit_cap,
        )
        self.decoder = _core.Decoder(weights.processor, side, [*map(self._layer, layers)], output)

    def _layer(self, index: int) -> _core.Layer:
        layer = self._weights.description.layers[index]
        return _core.Layer(
            self._block(layer.mixer),
            self._attention(layer.mixer),
            [self._feed_forward(block) for block in layer.feed_forwards],
            self._weights.vectors[layer.scale].item() if layer.scale else 1.0,
        )

    def _block(self, block: Block) -> _core.Block:
        return _core.Block(
            self._optional_norm(block.before),
            self._projection(*block.inputs),
            self._projection(block.output),
            self._optional_norm(block.after),
            block.scale,
        )

    def _attention(self, mixer: Attention) -> _core.Attention:
        if mixer.rope and mixer.rope not in self._ropes:
            self._ropes[mixer.rope] = _core.Rope(mixer.rope.frequencies, mixer.rope.scale)
        shared = mixer.shared_layer
        return _core.Attention(
            heads=mixer.heads,
            kv_heads=mixer.kv_heads,
            head_dim=mixer.head_dim,
            scale=mixer.score_scale,
            cap=mixer.score_cap,
            window=min(mixer.window, _core.LONGEST_SEQUENCE),
            rope=self._ropes[mixer.rope] if mixer.rope else None,
            query_norm=self._optional_norm(mixer.query_norm),
            key_norm=self._optional_norm(mixer.key_norm),
            value_norm=self._optional_norm(mixer.value_norm),
            growth=mixer.growth,
            growth_period=mixer.growth_period,
            shared_layer=None if shared is None else self._layers.index(shared),
            wide_cache=self._weights.is_f32,
        )

    def _feed_forward(self, block: FeedForward) -> _core.FeedForward:
        activation = _core.Activation[block.activation]
        return _core.FeedForward(self._block(block), activation, block.side_offset)

    def _projection(self, *parts: Linear) -> _core.Projection:
        return _core.Projection([self._linear(part) for part in parts])

    def _linear(self, part: Linear) -> _core.Linear:
        matrix, adapter = self._weights.matrices[part], None
        self.weight_bytes += matrix.nbytes
        if term := self._terms.get(part.name):
            adapter = _core.LowRank(*(pack(self._weights.processor, each, "f32") for each in term))
        return _core.Linear(matrix, self._bias(part), adapter)

    def _norm(self, norm: Norm) -> _core.Norm:
        weights = self._weights.vectors[norm].tolist() if norm.name else [1.0] * norm.size
        return _core.Norm([each * norm.gain for each in weights], self._bias(norm), norm.epsilon)

    def _optional_norm(self, norm: Norm | None) -> _core.Norm | None:
        return self._norm(norm) if norm else None

    def _bias(self, part: Linear | Norm) -> list[float]:
        bias = self._weights.biases.get(part)
        return [] if bias is None else list(bias.tolist())

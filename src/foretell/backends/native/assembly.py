"""A description and its weights, made into the C++ decoder."""

from collections.abc import Mapping, Sequence

from foretell.architectures.description import (
    Attention,
    Block,
    DeltaNet,
    FeedForward,
    Linear,
    Mamba,
    Mixer,
    Mixture,
    Norm,
    Vector,
)
from foretell.architectures.rope import Rope
from foretell.backends.native import _core
from foretell.backends.native.weights import Weights, pack
from foretell.checkpoints.adapter import LowRank


class Assembly:
    """Of the given layers. `terms` are LoRA terms that a pass computes beside the weights.

    With a `lender`, its layers attend to that decoder's keys and values.
    """

    def __init__(
        self,
        weights: Weights,
        layers: Sequence[int],
        terms: Mapping[str, LowRank],
        lender: "Assembly | None" = None,
    ) -> None:
        self._weights = weights
        self._terms = terms
        # Of the decoder whose caches it runs on.
        self._cached_layers: Sequence[int] = lender._cached_layers if lender else layers
        self._cache_format: str = lender._cache_format if lender else weights.cache_format
        self._ropes: dict[Rope, _core.Rope] = {}  # equal ones share their angles in a pass
        self.weight_bytes = 0  # that a pass of one row reads

        description = weights.description
        side = None
        if second := description.side:
            side = _core.SideInput(self.projection(second.projection), self._norm(second.norm))
        output = _core.Output(
            self._norm(description.norm),
            self.projection(description.head),
            description.logit_scale,
            description.logit_cap,
        )
        self.decoder: _core.Decoder = _core.Decoder(
            weights.processor,
            side,
            [*map(self._layer, layers)],
            output,
            lender.decoder if lender else None,
        )

    def _layer(self, index: int) -> _core.Layer:
        layer = self._weights.description.layers[index]
        blocks = [
            self._mixture(block) if isinstance(block, Mixture) else self._feed_forward(block)
            for block in layer.feed_forwards
        ]
        scale = self._vector(layer.scale, [1.0])[0]
        if not layer.mixer:
            return _core.Layer(None, None, blocks, scale)
        return _core.Layer(self._block(layer.mixer), self._mixer(layer.mixer), blocks, scale)

    def _block(self, block: Block) -> _core.Block:
        convolution = None
        if own := block.dynamic_conv:
            terms, taps = self.projection(own.terms), own.base.shape[1]
            convolution = _core.DynamicConv(terms, self._vector(own.base), taps)
        return _core.Block(
            self._optional_norm(block.before),
            self.projection(*block.inputs),
            self.projection(block.output),
            self._optional_norm(block.after),
            block.scale,
            convolution,
        )

    def _mixer(self, mixer: Mixer) -> _core.Mixer:
        if isinstance(mixer, Attention):
            return self._attention(mixer)
        bias = None if isinstance(mixer, DeltaNet) else mixer.convolution_bias
        taps = mixer.convolution.shape[-1]
        convolution = _core.Convolution(self._vector(mixer.convolution), self._vector(bias), taps)
        if isinstance(mixer, Mamba):
            return _core.mamba(convolution, self._mamba(mixer))
        if not isinstance(mixer, DeltaNet):
            return _core.short_conv(convolution)
        settings = _core.DeltaSettings(
            key_heads=mixer.key_heads,
            key_dim=mixer.key_dim,
            value_heads=mixer.decay_rates.shape[0],
            decay_rates=self._vector(mixer.decay_rates),
            decay_biases=self._vector(mixer.decay_biases),
            norm=self._norm(mixer.norm),
            tiled=mixer.tiled,
            order=mixer.order,
        )
        return _core.delta_net(convolution, settings)

    def _mamba(self, mixer: Mamba) -> _core.MambaSettings:
        groups = self._weights.vectors[mixer.norm_weights].reshape(mixer.groups, -1).tolist()
        return _core.MambaSettings(
            head_dim=mixer.output.inputs // mixer.skips.shape[0],
            key_dim=mixer.key_dim,
            decay_rates=self._vector(mixer.decay_rates),
            time_biases=self._vector(mixer.time_biases),
            skips=self._vector(mixer.skips),
            norms=[_core.Norm(weights, [], mixer.norm_epsilon) for weights in groups],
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
            shared_layer=None if shared is None else self._cached_layers.index(shared),
            cache_format=_core.Format[self._cache_format],
            gate=_core.Gate[mixer.gate],
            sinks=self._vector(mixer.sinks),
            causal=mixer.causal,
        )

    def _feed_forward(self, block: FeedForward) -> _core.FeedForward:
        activation = _core.Activation[block.activation]
        return _core.FeedForward(self._block(block), activation, block.side_offset)

    def _mixture(self, block: Mixture) -> _core.Mixture:
        count, others = len(block.experts), self.weight_bytes
        experts = [
            _core.Expert(self.projection(*each.inputs), self.projection(each.output))
            for each in block.experts
        ]
        self.weight_bytes = others + (self.weight_bytes - others) * block.active // count
        scales = [block.routed_scale * s for s in self._vector(block.expert_scales, [1.0] * count)]
        biases = self._vector(block.biases, [0.0] * count)
        routing = _core.Routing(
            block.active, block.sigmoid, block.normalize, biases, scales, block.epsilon
        )
        latent = [self.projection(each) for each in (block.latent_in, block.latent_out) if each]
        activation = _core.Activation[block.experts[0].activation]
        return _core.Mixture(
            before=self._norm(block.before),
            router_norm=self._optional_norm(block.router_norm, block.router_scales),
            router=self.projection(*filter(None, (block.router, block.shared_gate))),
            experts=_core.Experts(experts, activation, routing),
            routed_after=self._optional_norm(block.routed_after),
            shared=self._feed_forward(block.shared) if block.shared else None,
            after=self._optional_norm(block.after),
            scale=block.scale,
            latent=_core.Expert(*latent) if latent else None,
        )

    def _vector(self, part: Norm | Vector | None, absent: Sequence[float] = ()) -> list[float]:
        return list(self._weights.vectors[part].ravel().tolist() if part else absent)

    def projection(self, *parts: Linear) -> _core.Projection:
        return _core.Projection([self._linear(part) for part in parts])

    def _linear(self, part: Linear) -> _core.Linear:
        matrix, adapter = self._weights.matrices[part], None
        self.weight_bytes += matrix.nbytes
        if term := self._terms.get(part.name):
            adapter = _core.LowRank(*(pack(self._weights.processor, each, "f32") for each in term))
        return _core.Linear(matrix, self._bias(part), adapter)

    def _norm(self, norm: Norm, scales: Vector | None = None) -> _core.Norm:
        weights = self._vector(norm if norm.name else scales, [1.0] * norm.size)
        return _core.Norm([each * norm.gain for each in weights], self._bias(norm), norm.epsilon)

    def _optional_norm(self, norm: Norm | None, scales: Vector | None = None) -> _core.Norm | None:
        return self._norm(norm, scales) if norm else None

    def _bias(self, part: Linear | Norm) -> list[float]:
        bias = self._weights.biases.get(part)
        return [] if bias is None else list(bias.tolist())

"""The parts that Llama has, sized by a config. A family says only where it differs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foretell.architectures import rope
from foretell.architectures.description import (
    Attention,
    Description,
    FeedForward,
    Layer,
    Linear,
    Mixture,
    Norm,
    Slice,
    Table,
    Vector,
)
from foretell.core import checks

FULL, SLIDING = "full_attention", "sliding_attention"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MOST_LAYERS = _MOST_EXPERTS = 4096
_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"], "gelu_tanh"),
}


class UnimplementedError(Exception):
    """Its message names what a config asks for and the engine lacks."""


@dataclass(frozen=True)
class Parts:
    """Parts of the whole model or, from `of_layer`, of one layer."""

    config: Any  # of transformers
    wanted_context: int | None = None  # the user's, if there is one
    norm_offset: float = 0.0
    epsilon_field: str = "rms_norm_eps"
    prefix: str = "model"
    index: int = 0

    def of_layer(self, index: int, stack: str = "layers") -> "Parts":
        config = self.config.per_layer_config[index]
        return replace(self, config=config, prefix=f"{self.prefix}.{stack}.{index}", index=index)

    def size(self, field: str, default: int | None = None, most: int = 2**30) -> int:
        value = getattr(self.config, field, None)
        name = f"{field} in config.json"
        return checks.integer(name, default if value is None else value, 1, most)

    @property
    def layer_count(self) -> int:
        return self.size("num_hidden_layers", most=_MOST_LAYERS)

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", self.hidden // self.heads)

    @property
    def layer_type(self) -> str:
        kind: str = self.config.layer_types[self.index]
        if kind not in (FULL, SLIDING):
            raise UnimplementedError(f"layer_types={kind}")
        return kind

    def window(self) -> int:
        """For a family whose `layer_types` say which layers slide."""
        return self.size("sliding_window") if self.layer_type == SLIDING else 0

    def uniform_window(self) -> int:
        """For a family in which every layer slides, or none."""
        return self.size("sliding_window") if self.config.sliding_window else 0

    def activation(self, field: str) -> str:
        name = getattr(self.config, field)
        if name not in _ACTIVATIONS:
            raise UnimplementedError(f"{field}={name}")
        return _ACTIVATIONS[name]

    def rope(self, *, partial: bool = False) -> rope.Rope:
        """`partial` is for a family that can rotate only the start of each head."""
        parameters: Mapping[str, Any] = self.config.rope_parameters
        if "rope_type" not in parameters:
            parameters = parameters[self.layer_type]
        kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1)
        if kind not in rope.KINDS:
            raise UnimplementedError(f"rope_type={kind}")
        if share != 1 and not partial and kind != "proportional":
            raise UnimplementedError("partial_rotary_factor")
        dim = int(self.head_dim * share) if partial else self.head_dim
        context = self.size("max_position_embeddings")
        return rope.KINDS[kind](rope.Settings(parameters, dim, context, self.wanted_context))

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        return Linear(f"{self.prefix}.{name}", outputs, inputs, bool(bias))

    def vector(self, name: str) -> Vector:
        return Vector(f"{self.prefix}.{name}")

    def norm(self, name: str | None, size: int | None = None) -> Norm:
        path = name and f"{self.prefix}.{name}"
        epsilon = float(getattr(self.config, self.epsilon_field))
        return Norm(path, size or self.hidden, epsilon, offset=self.norm_offset)

    def attention(
        self, *, bias: bool = False, output_bias: bool | None = None, **changes: Any
    ) -> Attention:
        """`bias` is for all four projections, unless `output_bias` is given."""
        heads, dim, hidden = self.heads, self.head_dim, self.hidden
        kv_heads = self.size("num_key_value_heads")
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        output_bias = bias if output_bias is None else output_bias
        usual = Attention(
            before=self.norm("input_layernorm"),
            inputs=tuple(
                self.linear(f"self_attn.{letter}_proj", count * dim, hidden, bias)
                for letter, count in counts.items()
            ),
            output=self.linear("self_attn.o_proj", hidden, heads * dim, output_bias),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            score_scale=float(1 / np.sqrt(np.float32(dim))),
            rope=changes.pop("rope") if "rope" in changes else self.rope(),
        )
        return replace(usual, **changes)

    def qk_norms(self, *, each_head: bool = True) -> dict[str, Any]:
        """Changes for `attention`."""
        heads, kv_heads = (1, 1) if each_head else (self.heads, self.size("num_key_value_heads"))
        return {
            "query_norm": self.norm("self_attn.q_norm", heads * self.head_dim),
            "key_norm": self.norm("self_attn.k_norm", kv_heads * self.head_dim),
        }

    def mlp(
        self, *, bias: bool = False, act: str = "hidden_act", widen: int = 1, **changes: Any
    ) -> FeedForward:
        """`act` is the config's field for the activation."""
        hidden, inner = self.hidden, self.size("intermediate_size") * widen
        usual = FeedForward(
            before=self.norm("post_attention_layernorm"),
            inputs=tuple(self.linear(f"mlp.{n}_proj", inner, hidden, bias) for n in ("gate", "up")),
            output=self.linear("mlp.down_proj", hidden, inner, bias),
            activation=self.activation(act),
        )
        return replace(usual, **changes)

    def gated_mlp(
        self, name: str, inner: int, words: Sequence[str] = PROJECTIONS, act: str = "hidden_act"
    ) -> FeedForward:
        """With no norm. `words` name the gate, up and down projections within the module `name`."""
        gate, up, down = (f"{name}.{word}" for word in words)
        return FeedForward(
            before=None,
            inputs=tuple(self.linear(each, inner, self.hidden) for each in (gate, up)),
            output=self.linear(down, self.hidden, inner),
            activation=self.activation(act) if act else "silu",
        )

    def mixture(
        self,
        name: str,
        router: str,
        count: int,
        inner: int,
        *,
        words: Sequence[str] = PROJECTIONS,
        stacks: Sequence[str] = (),
        act: str = "hidden_act",
        **changes: Any,
    ) -> Mixture:
        """`name` is the experts' module. `stacks` are the tensors of all gates and ups, and of all
        downs, if they have unusual names."""
        upper, lower = (
            f"{self.prefix}.{each}"
            for each in stacks or (f"{name}.gate_up_proj", f"{name}.down_proj")
        )

        def expert(index: int) -> FeedForward:
            own = self.gated_mlp(f"{name}.{index}", inner, words, act)
            gate, up, down = (
                replace(part, expert=Slice(lower if role == "down" else upper, index, count, role))
                for part, role in zip(
                    (*own.inputs, own.output), ("gate", "up", "down"), strict=True
                )
            )
            return replace(own, inputs=(gate, up), output=down)

        return Mixture(
            before=changes.pop("before", None) or self.norm("post_attention_layernorm"),
            router=replace(self.linear(router, count, self.hidden), precise=True),
            experts=tuple(
                map(expert, range(checks.integer("the experts", count, 1, _MOST_EXPERTS)))
            ),
            active=changes.pop("active", None) or self.size("num_experts_per_tok"),
            **changes,
        )

    def decoder(
        self, layer: Callable[["Parts"], Layer], embedding_scale: float = 1.0, **changes: Any
    ) -> Description:
        layers = tuple(layer(self.of_layer(index)) for index in range(self.layer_count))
        mixers = (each.mixer for each in layers if isinstance(each.mixer, Attention))
        contexts = [mixer.rope.context for mixer in mixers if mixer.rope]
        vocabulary = self.size("vocab_size")
        usual = Description(
            embeddings=Table("model.embed_tokens", vocabulary, self.hidden, embedding_scale),
            layers=layers,
            norm=self.norm("norm"),
            head=Linear("lm_head", vocabulary, self.hidden),
            tied=bool(self.config.tie_word_embeddings),
            context=max(contexts, default=self.size("max_position_embeddings")),
        )
        return replace(usual, **changes)

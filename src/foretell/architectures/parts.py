"""The parts that Llama has, sized by a config. A family says only where it differs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np

from foretell.architectures import rope
from foretell.architectures.description import (
    Attention,
    Description,
    FeedForward,
    Head,
    Layer,
    Linear,
    Mixture,
    Norm,
    Slice,
    Table,
    Vector,
)
from foretell.checkpoints.gguf.configs import FULL, SLIDING, Config, Fields
from foretell.core import checks

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MOST_LAYERS = _MOST_EXPERTS = 4096
_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    "relu2": "relu2",
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"], "gelu_tanh"),
}


class UnimplementedError(Exception):
    """Its message names what a config asks for and the engine lacks."""


@dataclass(frozen=True)
class Parts:
    """Parts of the whole model or, from `of_layer`, of one layer."""

    config: Any  # a ModelConfig
    wanted_context: int | None = None  # the user's, if there is one
    norm_offset: float = 0.0
    epsilon_field: str = "rms_norm_eps"
    centered: bool = False  # its norms are LayerNorm
    prefix: str = "model"
    stack: str = "layers"  # the module that holds the layers
    index: int = 0

    def within(self, module: str) -> "Parts":
        return replace(self, prefix=f"{self.prefix}.{module}") if module else self

    def of_layer(self, index: int) -> "Parts":
        config = self.config.of_layer(index)
        return replace(self.within(f"{self.stack}.{index}"), config=config, index=index)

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

    def layer_type(self, *others: str) -> str:
        """Full attention, or one of the family's other kinds: by default, sliding attention."""
        kind: str = self.config.layer_types[self.index]
        if kind not in (FULL, *(others or [SLIDING])):
            raise UnimplementedError(f"layer_types={kind}")
        return kind

    def window(self) -> int:
        """For a family whose `layer_types` say which layers slide."""
        return self.size("sliding_window") if self.layer_type() == SLIDING else 0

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
            parameters = parameters[self.layer_type()]
        kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1)
        if kind not in rope.KINDS:
            raise UnimplementedError(f"rope_type={kind}")
        if share != 1 and not partial and kind != "proportional":
            raise UnimplementedError("partial_rotary_factor")
        dim = int(self.head_dim * share) if partial else self.head_dim
        context = self.size("max_position_embeddings")
        return rope.KINDS[kind](rope.Settings(parameters, dim, context, self.wanted_context))

    def linear(self, name: str, outputs: int, inputs: int, bias: Any = False, **own: Any) -> Linear:
        return Linear(f"{self.prefix}.{name}", outputs, inputs, bool(bias), **own)

    def vector(self, name: str, *shape: int) -> Vector:
        return Vector(f"{self.prefix}.{name}", shape)

    def norm(self, name: str | None, size: int | None = None) -> Norm:
        path = name and f"{self.prefix}.{name}"
        epsilon = float(getattr(self.config, self.epsilon_field))
        return Norm(path, size or self.hidden, epsilon, self.centered, self.norm_offset)

    def attention(
        self,
        module: str = "self_attn",
        *,
        bias: bool = False,
        output_bias: bool | None = None,
        **changes: Any,
    ) -> Attention:
        """`bias` is for all four projections, unless `output_bias` is given."""
        heads, dim, hidden = self.heads, self.head_dim, self.hidden
        kv_heads = self.size("num_key_value_heads")
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        output_bias = bias if output_bias is None else output_bias
        usual = Attention(
            before=self.norm("input_layernorm"),
            inputs=tuple(
                self.linear(f"{module}.{letter}_proj", count * dim, hidden, bias)
                for letter, count in counts.items()
            ),
            output=self.linear(f"{module}.o_proj", hidden, heads * dim, output_bias),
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
        self,
        module: str = "mlp",
        inner: int | None = None,
        *,
        words: Sequence[str] = _PROJECTIONS,  # the names of any gate, the up and the down
        width: int | None = None,  # of its input and output, if not the residual's
        act: str | None = "hidden_act",  # the config's field for the activation; None is SiLU
        bias: bool = False,
        **changes: Any,
    ) -> FeedForward:
        at, inner = self.within(module), inner or self.size("intermediate_size")
        width = width or self.hidden
        usual = FeedForward(
            before=self.norm("post_attention_layernorm"),
            inputs=tuple(at.linear(word, inner, width, bias) for word in words[:-1]),
            output=at.linear(words[-1], width, inner, bias),
            activation=self.activation(act) if act else "silu",
        )
        return replace(usual, **changes)

    def mixture(
        self,
        module: str = "mlp",
        router: str = "gate",
        count: str = "num_experts",  # these three are fields of the config
        inner: str = "moe_intermediate_size",
        active: str = "num_experts_per_tok",
        *,
        words: Sequence[str] = _PROJECTIONS,
        stacks: Sequence[str] = ("experts.gate_up_proj", "experts.down_proj"),  # if not one by one
        act: str | None = "hidden_act",
        width: int | None = None,
        **changes: Any,
    ) -> Mixture:
        at, total = self.within(module), self.size(count, most=_MOST_EXPERTS)

        roles = ("gate", "up", "down")[-len(words) :]

        def stacked(part: Linear, index: int, role: str) -> Linear:
            stack = f"{at.prefix}.{stacks[role == 'down']}"
            is_paired = role != "down" and "gate" in roles
            place = Slice(stack, index, total, role, "halves" if is_paired else None)
            return replace(part, expert=place)

        def expert(index: int) -> FeedForward:
            own = at.mlp(f"experts.{index}", self.size(inner), words=words, act=act, width=width)
            *inputs, output = map(stacked, (*own.inputs, own.output), repeat(index), roles)
            return replace(own, before=None, inputs=tuple(inputs), output=output)

        usual = Mixture(
            before=self.norm("post_attention_layernorm"),
            router=at.linear(router, total, self.hidden, precise=True),
            experts=tuple(map(expert, range(total))),
            active=self.size(active),
        )
        return replace(usual, **changes)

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
            tied=bool(getattr(self.config, "tie_word_embeddings", False)),
            context=max(contexts, default=self.size("max_position_embeddings")),
        )
        return replace(usual, **changes)


@dataclass(frozen=True)
class Family:
    decoders: Mapping[str, Callable[[Parts], Description]]  # by `model_type`
    gguf_configs: Mapping[str, Callable[[Fields], Config]]  # by `general.architecture`
    # A part's name in GGUF by its own, both within a layer. It need not repeat the usual ones.
    gguf_names: Mapping[str, str] = field(default_factory=dict)
    permuted: bool = False  # GGUF interleaves the two halves of each head of queries and keys
    multimodal: tuple[str, ...] = ()  # model types that run as the text model within them
    per_layer: tuple[str, ...] = ()  # fields of the config that may differ between layers
    own_head: Callable[[Parts, Description], Head] | None = None  # that a checkpoint may hold

"""DFlash, DFlash 2 and DSpark, from a config in the layout of any of their publishers.

z-lab keeps its settings in `dflash_config`, and DeepSpec and `speculators` at the top.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foretell.architectures.description import (
    Attention,
    BlockHead,
    Description,
    DynamicConv,
    Layer,
    Linear,
    Table,
)
from foretell.architectures.families import gemma4
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import SLIDING, Config, Fields
from foretell.checkpoints.gguf.head import GgufHead
from foretell.checkpoints.heads import HeadCheckpoint
from foretell.core import checks

Settings = Mapping[str, Any]

# DSpark corrects the whole vocabulary, which would read a large matrix for each level of a tree.
_MARKOV_CANDIDATES = 256
_MOST_SLOTS = 64


def block_head(head: HeadCheckpoint | GgufHead, target: Description) -> BlockHead:
    settings = {**head.settings, **(head.settings.get("dflash_config") or {})}
    if settings.get("markov_head_type", "vanilla") != "vanilla":
        raise UnimplementedError(f"markov_head_type={settings['markov_head_type']}")
    if settings.get("attention_value_scale"):
        raise UnimplementedError("attention_value_scale")
    model = Parts(head.config)
    body, hidden = _body(model, settings, target), model.hidden
    taps, width = _taps(settings, model.layer_count), settings.get("target_hidden_size") or hidden
    is_deepspec = "DSpark" in str(settings.get("architectures")) and "target_layer_ids" in settings
    first_slot = int(not settings.get("sample_from_anchor", is_deepspec))
    size = checks.integer("block_size", settings.get("block_size", 16), 2, _MOST_SLOTS)
    is_narrow = body.head.outputs != body.embeddings.rows
    described = BlockHead(
        body=body,
        taps=taps,
        width=width,
        fuse=Linear("fc", hidden, len(taps) * width),
        state_norm=model.norm("hidden_norm"),
        own_embeddings=head.holds("embed_tokens.weight"),
        own_output=head.holds("lm_head.weight") or is_narrow,
        token_offsets="d2t" if is_narrow else None,
        mask_token=checks.integer(
            "mask_token_id", settings.get("mask_token_id"), 0, body.embeddings.rows - 1
        ),
        slots=size - first_slot,
        first_slot=first_slot,
    )
    if settings.get("selector_rank"):
        return _with_selector(described, settings)
    described = (
        _with_markov(described, settings["markov_rank"])
        if settings.get("markov_rank")
        else described
    )
    if not head.holds("confidence_head.proj.weight"):
        return described
    rank = (
        settings.get("markov_rank", 0) if settings.get("confidence_head_with_markov", True) else 0
    )
    confidence = Linear("confidence_head.proj", 1, hidden + rank, bias=True, precise=True)
    return replace(described, confidence=confidence)


def _body(model: Parts, settings: Settings, target: Description) -> Description:
    """Qwen3's layers, whatever the config is called. DeepSpec's heads for Gemma 4 have Gemma's."""
    if model.config.model_type in gemma4.FAMILY.decoders:
        body = gemma4.gemma4(model)
        body = replace(body, layers=tuple(_in_block(each, False) for each in body.layers))
    else:
        body = model.decoder(lambda at: _layer(at, settings))
    scale = settings.get("input_embedding_scale") or target.embeddings.scale
    return replace(
        body,
        embeddings=replace(body.embeddings, scale=scale),
        head=replace(body.head, outputs=settings.get("draft_vocab_size") or body.head.outputs),
        tied=False,
        logit_scale=settings.get("output_multiplier") or 1.0,
        logit_cap=settings.get("final_logit_softcapping") or 0.0,
        interleaved=not settings.get("rope_is_neox_style", True),
    )


def _layer(at: Parts, settings: Settings) -> Layer:
    config, kinds = at.config, getattr(at.config, "layer_types", None)
    window = at.size("sliding_window") if kinds and at.layer_type() == SLIDING else 0
    if settings.get("use_swa"):
        window = settings.get("swa_window_size") or settings["sliding_window"]
    mixer = at.attention(
        bias=config.attention_bias,
        window=window,
        rope=at.rope(partial=True),
        dynamic_conv=_convolution(at.within("attention_conv"), settings),
        **at.qk_norms(),
    )
    mlp = at.mlp(dynamic_conv=_convolution(at.within("mlp_conv"), settings))
    # Unless the config says, only a sliding layer is causal.
    said = (settings.get(name) for name in ("is_causal", "causal"))
    usual = bool(window) and not settings.get("sliding_window_non_causal")
    return _in_block(Layer(mixer, mlp), next((each for each in said if each is not None), usual))


def _in_block(layer: Layer, causal: bool) -> Layer:
    assert isinstance(layer.mixer, Attention)
    return replace(layer, mixer=replace(layer.mixer, causal=causal))


def _convolution(at: Parts, settings: Settings) -> DynamicConv | None:
    if not (taps := settings.get("conv_kernel_size")):
        return None
    terms = 2 * taps * (at.hidden // settings["conv_group_size"])
    return DynamicConv(
        at.linear("kernel_projection", terms, at.hidden),
        at.vector("base_kernel", 2, taps, at.hidden),
    )


def _taps(settings: Settings, layers: int) -> tuple[int, ...]:
    """`target_layer_ids` name the layers that the states come out of. The first DFlash heads have
    none, and spread theirs evenly."""
    if not (taps := settings.get("aux_hidden_state_layer_ids")):
        if not (ids := settings.get("target_layer_ids")):
            count = settings["num_target_layers"]
            spread = (round(1 + at * (count - 4) / (layers - 1)) for at in range(layers))
            ids = list(spread) if layers > 1 else [count // 2]
        taps = [layer + 1 for layer in ids]
    return tuple(checks.integer("each tapped layer", tap, 0) for tap in taps)


def _with_markov(head: BlockHead, rank: int) -> BlockHead:
    return replace(
        head,
        predecessors=Table("markov_head.markov_w1", head.body.embeddings.rows, rank),
        successors=Table("markov_head.markov_w2", head.body.head.outputs, rank),
        candidates=_MARKOV_CANDIDATES,
    )


def _with_selector(head: BlockHead, settings: Settings) -> BlockHead:
    rank, body = settings["selector_rank"], head.body
    return replace(
        head,
        predecessors=Table("candidate_selector.predecessor_codebook", body.embeddings.rows, rank),
        successors=Table("candidate_selector.successor_codebook", body.head.outputs, rank),
        gate=Linear("candidate_selector.hidden_projection", rank, body.head.inputs, precise=True),
        candidates=checks.integer("selector_top_k", settings["selector_top_k"], 1),
    )


def _config(fields: Fields) -> Config:
    def width(tensor: str) -> int:
        return fields.tensors[tensor].shape[-1] if tensor in fields.tensors else 0

    same = ("block_size", "sample_from_anchor", "conv_kernel_size", "conv_group_size")
    settings = {key: fields.get(key) for key in (*same, "selector_rank", "selector_top_k")}
    config = fields.usual("qwen3", rope_parameters=fields.partial_rope())
    tokens = fields.tensors.get("d2t")
    settings |= {
        "aux_hidden_state_layer_ids": fields.get("target_layers"),
        "mask_token_id": fields.metadata.get("tokenizer.ggml.mask_token_id"),
        "is_causal": fields.get("attention.causal"),
        "draft_vocab_size": tokens and tokens.shape[0],
        "markov_rank": width("markov_w1.weight"),
        "confidence_head_with_markov": width("conf_proj.weight") > config["hidden_size"],
        "input_embedding_scale": fields.get("embedding_scale"),
        "output_multiplier": fields.get("logit_scale"),
        "final_logit_softcapping": fields.get("final_logit_softcapping"),
        "attention_value_scale": fields.get("attention.value_scale"),
    }
    return config | fields.windows(1) | {"dflash_config": settings}


_NAMES = {
    "model.hidden_norm": "enc.output_norm",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
    "candidate_selector.hidden_projection": "selector_hidden",
}
GGUF_FAMILY = Family({}, {"dflash": _config}, _NAMES)

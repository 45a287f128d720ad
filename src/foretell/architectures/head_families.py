"""Each kind of trained draft head, as a function from its config to a description."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from foretell.architectures import hybrids
from foretell.architectures.description import (
    BEFORE_NORM,
    SCORED_OUTPUT,
    Attention,
    Description,
    Head,
    Layer,
    Linear,
    Norm,
)
from foretell.architectures.families import FAMILIES, gemma_layer
from foretell.architectures.mixtures import qwen_feed_forward
from foretell.architectures.parts import FULL, SLIDING, Parts, UnimplementedError
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.heads import HeadCheckpoint
from foretell.core import checks
from foretell.core.errors import ForetellError

log = logging.getLogger("foretell")


def multi_token_prediction(config: Any, target: Description) -> Head:
    """The layer that Qwen3.5 and Qwen3-Next checkpoints hold under `mtp`."""
    model, hidden = Parts(config, norm_offset=1.0, prefix="mtp"), config.hidden_size
    at = replace(model, prefix="mtp.layers.0", index=len(target.layers))
    mixer = replace(hybrids.gated_attention(at), rope=target.attentions[-1].rope)
    layer = Layer(mixer, at.mlp() if config.model_type == "qwen3_5_text" else qwen_feed_forward(at))
    return Head(
        body=replace(target, layers=(layer,), norm=model.norm("norm"), tied=False),
        taps=(len(target.layers),),
        width=hidden,
        embedding_norm=model.norm("pre_fc_norm_embedding"),
        state_norm=model.norm("pre_fc_norm_hidden"),
        join=model.linear("fc", hidden, 2 * hidden),
        own_output=False,
    )


def gemma4_assistant(head: HeadCheckpoint, target: Description) -> Head:
    """Its layers attend to the keys and values of the target's last layer of the same kind."""
    config = head.config
    model, width = Parts(config.text_config), config.backbone_hidden_size
    owners = {
        SLIDING if layer.mixer.window else FULL: index
        for index, layer in enumerate(target.layers)
        if isinstance(layer.mixer, Attention) and layer.mixer.shared_layer is None
    }

    def layer(at: Parts) -> Layer:
        norm = at.qk_norms()["query_norm"]
        usual = gemma_layer(
            at, score_scale=1.0, query_norm=norm, shared_layer=owners[at.layer_type]
        )
        mixer = replace(usual.mixer, inputs=usual.mixer.inputs[:1])
        return replace(usual, mixer=mixer, scale=at.vector("layer_scalar"))

    described = Head(
        body=model.decoder(layer, tied=bool(config.tie_word_embeddings)),
        taps=(SCORED_OUTPUT,),  # so a prompt still skips the layers that share their keys
        width=width,
        join=Linear("pre_projection", model.hidden, 2 * width),
        widen=Linear("post_projection", width, model.hidden),
    )
    if not config.use_ordered_embeddings:
        return described
    return replace(
        described,
        clusters=Linear(
            "masked_embedding.centroids", config.num_centroids, model.hidden, precise=True
        ),
        cluster_tokens="masked_embedding.token_ordering",
        best_clusters=config.centroid_intermediate_top_k,
    )


def eagle3(head: HeadCheckpoint, target: Description) -> Head:
    """In the layout of its authors, where its layer is `midlayer`, or in that of `speculators`."""
    config, settings, count = head.config, head.settings, len(target.layers)
    if config.model_type not in ("llama", "qwen3"):
        raise UnimplementedError(f"EAGLE-3 with {config.model_type} layers")
    model = Parts(config)
    body, hidden = FAMILIES[config.model_type](model), model.hidden
    at, is_original = model.of_layer(0), head.holds("midlayer.hidden_norm.weight")
    if is_original:
        at = replace(at, prefix="midlayer")
        norms = at.qk_norms() if config.model_type == "qwen3" else {}
        body = replace(
            body, layers=(Layer(at.attention(bias=config.attention_bias, **norms), at.mlp()),)
        )
    first, *others = body.layers
    doubled = tuple(replace(each, inputs=2 * hidden) for each in first.mixer.inputs)
    first = replace(first, mixer=replace(first.mixer, before=None, inputs=doubled))

    # SpecForge and Model Optimizer name the layers that the states come out of.
    nested = (settings.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids") or ()
    taps = settings.get("eagle_aux_hidden_state_layer_ids") or [layer + 1 for layer in nested]
    taps = [
        checks.integer("each tapped layer", tap, 0) for tap in taps or [2, count // 2, count - 3]
    ]
    tap_norms: tuple[Norm, ...] = ()
    if settings.get("norm_before_fc"):
        tap_norms = (model.norm("input_norm", len(taps) * hidden),)
    elif settings.get("fc_norm"):
        tap_norms = tuple(model.norm(f"fc_norm.{index}") for index in range(len(taps)))
    outputs = settings.get("draft_vocab_size") or body.head.outputs
    return Head(
        body=replace(
            body, layers=(first, *others), head=replace(body.head, outputs=outputs), tied=False
        ),
        taps=tuple(BEFORE_NORM if tap == count else tap for tap in taps),
        width=settings.get("target_hidden_size") or hidden,
        tap_norms=tap_norms,
        fuse=Linear("fc", hidden, len(taps) * (settings.get("target_hidden_size") or hidden)),
        embedding_norm=at.norm("input_layernorm"),
        state_norm=at.norm("hidden_norm"),
        normed_residual=bool(settings.get("norm_before_residual")),
        normed_output=bool(settings.get("norm_output")),
        own_embeddings=head.holds("embed_tokens.weight"),
        own_output=head.holds("lm_head.weight") or outputs != body.head.outputs,
        token_offsets="d2t" if outputs != body.head.outputs else None,
    )


HEAD_FAMILIES = {"eagle3": eagle3, "gemma4_assistant": gemma4_assistant}


def holds_head(checkpoint: Checkpoint | GgufCheckpoint) -> bool:
    """Whether a target has a layer for multi-token prediction, of a kind that is implemented."""
    return (
        checkpoint.config.model_type.startswith(("qwen3_5", "qwen3_next")) and checkpoint.has_head
    )


def describe_head(checkpoint: Checkpoint | GgufCheckpoint, target: Description, name: str) -> Head:
    """`name` is the target's. `checkpoint` is the head's own, or that of a target with one."""
    if not isinstance(checkpoint, HeadCheckpoint):
        if not holds_head(checkpoint):
            raise ForetellError(f"{checkpoint.name} holds no head for multi-token prediction")
        return multi_token_prediction(checkpoint.config.get_text_config(), target)
    if checkpoint.kind not in HEAD_FAMILIES:
        raise ForetellError(
            f"{checkpoint.name} is a {checkpoint.kind} head, which is not implemented"
        )
    trained_for = checkpoint.target or "another model"
    refusal = f"{checkpoint.name} is a head for {trained_for}, not for {name}"
    has_both = len({bool(mixer.window) for mixer in target.attentions}) == 2
    if checkpoint.kind == "gemma4_assistant" and not has_both:
        raise ForetellError(f"{refusal}: it reads the keys and values of a Gemma 4")
    try:
        head = HEAD_FAMILIES[checkpoint.kind](checkpoint, target)
    except UnimplementedError as missing:
        raise ForetellError(f"{checkpoint.name} uses {missing}, which is not implemented") from None
    if difference := _difference(head, target):
        raise ForetellError(f"{refusal}: {difference}")
    if checkpoint.target and Path(checkpoint.target).name.lower() not in name.lower():
        log.warning("%s was trained to follow %s, not %s", checkpoint.name, trained_for, name)
    return head if head.own_output else replace(head, body=replace(head.body, head=target.head))


def _difference(head: Head, target: Description) -> str | None:
    if head.width != target.embeddings.width:
        return f"it reads hidden states of {head.width} values, not {target.embeddings.width}"
    if head.body.embeddings.rows != target.head.outputs:
        return f"it knows {head.body.embeddings.rows} tokens, not {target.head.outputs}"
    if max(head.taps) > len(target.layers):
        return f"it reads the layers {list(head.taps)}, and there are {len(target.layers)}"
    for own in head.body.attentions:
        lent = own if own.shared_layer is None else target.layers[own.shared_layer].mixer
        assert isinstance(lent, Attention)
        if (own.kv_heads, own.head_dim, own.window) != (lent.kv_heads, lent.head_dim, lent.window):
            return "its attention does not fit the target's keys and values"
    return None

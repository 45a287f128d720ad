"""Each kind of trained draft head, as a function from its config to a description."""

import logging
from dataclasses import replace
from pathlib import Path

from foretell.architectures.block_heads import block_head
from foretell.architectures.description import Attention, Description, Head, Layer, Linear, Norm
from foretell.architectures.families import FAMILIES, gemma, text_config
from foretell.architectures.parts import Parts, UnimplementedError
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.configs import FULL, SLIDING
from foretell.checkpoints.gguf.head import GgufHead
from foretell.checkpoints.heads import HeadCheckpoint
from foretell.core import checks
from foretell.core.errors import ForetellError

log = logging.getLogger("foretell")


def gemma4_assistant(head: HeadCheckpoint | GgufHead, target: Description) -> Head:
    """Its layers attend to the keys and values of the target's last layer of the same kind."""
    config = head.config
    model, width = Parts(config.get_text_config()), config.backbone_hidden_size
    owners = {
        SLIDING if layer.mixer.window else FULL: index
        for index, layer in enumerate(target.layers)
        if isinstance(layer.mixer, Attention) and layer.mixer.shared_layer is None
    }

    def layer(at: Parts) -> Layer:
        norm, owner = at.qk_norms()["query_norm"], owners[at.layer_type()]
        usual = gemma.layer(at, score_scale=1.0, query_norm=norm, shared_layer=owner)
        assert usual.mixer
        mixer = replace(usual.mixer, inputs=usual.mixer.inputs[:1])
        return replace(usual, mixer=mixer, scale=at.vector("layer_scalar", 1))

    described = Head(
        body=model.decoder(layer, tied=bool(config.tie_word_embeddings)),
        taps=(Head.SCORED_OUTPUT,),  # so a prompt still skips the layers that share their keys
        width=width,
        join=Linear("pre_projection", model.hidden, 2 * width),
        widen=Linear("post_projection", width, model.hidden),
    )
    if not config.use_ordered_embeddings:
        return described
    count = config.num_centroids
    return replace(
        described,
        clusters=Linear("masked_embedding.centroids", count, model.hidden, precise=True),
        cluster_tokens="masked_embedding.token_ordering",
        best_clusters=config.centroid_intermediate_top_k,
    )


def eagle3(head: HeadCheckpoint | GgufHead, target: Description) -> Head:
    """In the layout of its authors, where its layer is `midlayer`, or in that of `speculators`."""
    config, settings, count = head.config, head.settings, len(target.layers)
    if config.model_type not in ("llama", "qwen3"):
        raise UnimplementedError(f"EAGLE-3 with {config.model_type} layers")
    model = Parts(config)
    body, hidden = FAMILIES[config.model_type].decoders[config.model_type](model), model.hidden
    at, is_original = model.of_layer(0), head.holds("midlayer.hidden_norm.weight")
    first, *others = body.layers
    if is_original:
        at = replace(at, prefix="midlayer")
        norms = at.qk_norms() if config.model_type == "qwen3" else {}
        first, others = Layer(at.attention(bias=config.attention_bias, **norms), at.mlp()), []
    assert first.mixer
    doubled = tuple(replace(each, inputs=2 * hidden) for each in first.mixer.inputs)
    first = replace(first, mixer=replace(first.mixer, before=None, inputs=doubled))

    # SpecForge and Model Optimizer name the layers that the states come out of.
    nested = (settings.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids") or ()
    taps = settings.get("eagle_aux_hidden_state_layer_ids") or [layer + 1 for layer in nested]
    taps = [checks.integer("each tapped layer", t, 0) for t in taps or [2, count // 2, count - 3]]
    tap_norms: tuple[Norm, ...] = ()
    if settings.get("norm_before_fc"):
        tap_norms = (model.norm("input_norm", len(taps) * hidden),)
    elif settings.get("fc_norm"):
        tap_norms = tuple(model.norm(f"fc_norm.{index}") for index in range(len(taps)))
    output = replace(body.head, outputs=settings.get("draft_vocab_size") or body.head.outputs)
    width = settings.get("target_hidden_size") or hidden
    return Head(
        body=replace(body, layers=(first, *others), head=output, tied=False),
        taps=tuple(Head.BEFORE_NORM if tap == count else tap for tap in taps),
        width=width,
        tap_norms=tap_norms,
        fuse=Linear("fc", hidden, len(taps) * width),
        embedding_norm=at.norm("input_layernorm"),
        state_norm=at.norm("hidden_norm"),
        normed_residual=bool(settings.get("norm_before_residual")),
        normed_output=bool(settings.get("norm_output")),
        own_embeddings=head.holds("embed_tokens.weight"),
        own_output=head.holds("lm_head.weight") or output != body.head,
        token_offsets="d2t" if output != body.head else None,
    )


def mtp(head: Checkpoint | GgufCheckpoint, target: Description) -> Head:
    """A family's own layer for multi-token prediction, in its model's file or in another."""
    config = text_config(head.config)
    if not (own_head := FAMILIES[config.model_type].own_head) or not head.has_head:
        raise ForetellError(f"{head.name} holds no head for multi-token prediction")
    return own_head(Parts(config), target)


HEAD_FAMILIES = {"eagle3": eagle3, "gemma4_assistant": gemma4_assistant, "mtp": mtp}
HEAD_FAMILIES |= dict.fromkeys(("dflash", "dflash2", "dspark"), block_head)


def takes_mtp_file(checkpoint: GgufCheckpoint) -> bool:
    """Whether its family has a head that may lie beside it under that name, as Gemma 4's does."""
    family = FAMILIES[checkpoint.config.model_type]
    return bool(family.own_head or family is FAMILIES["gemma4_text"]) and not checkpoint.has_head


def holds_head(checkpoint: Checkpoint | GgufCheckpoint) -> bool:
    """Whether a target has a layer for multi-token prediction, of a kind that is implemented."""
    family = FAMILIES.get(text_config(checkpoint.config).model_type)
    return bool(family and family.own_head and checkpoint.has_head)


def describe_head(checkpoint: Checkpoint | GgufCheckpoint, target: Description, name: str) -> Head:
    """`name` is the target's. `checkpoint` is the head's own, or that of a target with one."""
    if not isinstance(checkpoint, HeadCheckpoint | GgufHead):
        return mtp(checkpoint, target)
    if (kind := checkpoint.kind) not in HEAD_FAMILIES:
        raise ForetellError(f"{checkpoint.name} is a {kind} head, which is not implemented")
    trained_for = checkpoint.target or "another model"
    refusal = f"{checkpoint.name} is a head for {trained_for}, not for {name}"
    has_both = len({bool(mixer.window) for mixer in target.attentions}) == 2
    if kind == "gemma4_assistant" and not has_both:
        raise ForetellError(f"{refusal}: it reads the keys and values of a Gemma 4")
    layers = checkpoint.settings.get("num_hidden_layers" if kind == "mtp" else "num_target_layers")
    if layers and layers != len(target.layers):
        raise ForetellError(f"{refusal}: it follows {layers} layers, not {len(target.layers)}")
    try:
        head = HEAD_FAMILIES[kind](checkpoint, target)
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

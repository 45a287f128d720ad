"""Tiny block drafters, each saved as it is published, with a reference that guesses in torch."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import tiny
from heads import randomized

MASK = 270
RANK = 8


class Convolution(nn.Module):
    """Two taps, and groups of 8 channels."""

    def __init__(self, hidden):
        super().__init__()
        self.base_kernel = nn.Parameter(torch.tensor([[1.0], [0.0]]).repeat(2, 1, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * 2 * hidden // 8, bias=False)

    def around(self, function, rows):
        terms = self.kernel_projection(rows).repeat_interleave(8, -1).unflatten(-1, (2, 2, -1))

        def convolved(side, rows):
            own, before = (self.base_kernel[side] + terms[:, :, side]).unbind(2)
            return own * rows + before * nn.functional.pad(rows, (0, 0, 1, -1))

        return convolved(1, function(convolved(0, rows)))


class Backbone(nn.Module):
    """Of transformers' Qwen3 parts. test_blocks.py holds it to each kind's own code."""

    def __init__(self, config, taps, *, convolves=False):
        super().__init__()
        hidden, self.config, self.interleaved = config.hidden_size, config, False
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.hidden_norm, self.norm = qwen3.Qwen3RMSNorm(hidden), qwen3.Qwen3RMSNorm(hidden)
        count = config.num_hidden_layers
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, at) for at in range(count))
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)
        for layer in self.layers if convolves else ():
            layer.attention_conv, layer.mlp_conv = Convolution(hidden), Convolution(hidden)

    def forward(self, tapped, rows):
        context = self.hidden_norm(self.fc(tapped))
        for layer in self.layers:
            for name, norm, function in (
                ("attention_conv", layer.input_layernorm, self.attention(layer.self_attn, context)),
                ("mlp_conv", layer.post_attention_layernorm, layer.mlp),
            ):
                own = getattr(layer, name, None)
                rows = rows + (own.around(function, norm(rows)) if own else function(norm(rows)))
        return self.norm(rows)

    def attention(self, parts, context):
        def attend(rows):
            both, count = torch.cat([context, rows], 1), rows.shape[1]
            queries, keys, values = (
                part(both).unflatten(-1, (-1, parts.head_dim)).transpose(1, 2)
                for part in (parts.q_proj, parts.k_proj, parts.v_proj)
            )
            pair = [parts.q_norm(queries), parts.k_norm(keys)]
            if self.interleaved:
                pair = [torch.cat([each[..., ::2], each[..., 1::2]], -1) for each in pair]
            places = torch.arange(both.shape[1])
            queries, keys = qwen3.apply_rotary_pos_emb(*pair, *self.rotary(both, places[None]))
            back, window = places[-count:, None] - places, parts.sliding_window
            seen = (back >= 0) & (back < window) if window else None
            mixed = nn.functional.scaled_dot_product_attention(
                queries[:, :, -count:], keys, values, seen, enable_gqa=True
            )
            return parts.o_proj(mixed.transpose(1, 2).flatten(2))

        return attend


class DFlash:
    """In z-lab's layout. The last token's own row guesses nothing."""

    FIRST_SLOT, CANDIDATES, CONVOLVES = 1, None, False

    def __init__(self, folder, built=None, taps=(1, 3), size=8, **fields):
        self.built = built or tiny.model(num_hidden_layers=4)
        self.target, self.draft = tiny.save(self.built, folder / "target"), str(folder / "head")
        self.taps, self.size, target = taps, size, self.built.config
        own = {"hidden_size": target.hidden_size, "intermediate_size": 96, "num_hidden_layers": 2}
        self.config = tiny.config("qwen3", head_dim=16, **own | fields)
        self.head = Backbone(self.config, len(taps), convolves=self.CONVOLVES)
        self.add_parts(self.head, target.hidden_size)
        randomized(self.head)
        self.head.interleaved = fields.get("rope_is_neox_style") is False
        settings = {"target_layer_ids": [tap - 1 for tap in taps], "mask_token_id": MASK}
        self.stored = self.published(settings | {"block_size": size})
        if "transformer_layer_config" not in self.stored:
            self.stored |= self.config.to_diff_dict() | self.stored
            self.stored["num_target_layers"] = target.num_hidden_layers
        self.save()

    def add_parts(self, head, hidden):
        pass

    def published(self, settings):
        return {"architectures": ["DFlashDraftModel"], "dflash_config": settings}

    def tensors(self):
        return dict(self.head.state_dict())

    def save(self):
        Path(self.draft).mkdir(exist_ok=True)
        Path(self.draft, "config.json").write_text(json.dumps(self.stored))
        save_file(self.tensors(), Path(self.draft, "model.safetensors"), {"format": "pt"})

    def inputs(self, ids, slots):
        """For the blocks that follow a batch of texts: the tapped states, and the rows."""
        with torch.no_grad():
            states = self.built(ids[:, :-1], output_hidden_states=True).hidden_states
            block = nn.functional.pad(ids[:, -1:], (0, slots + self.FIRST_SLOT - 1), value=MASK)
            rows = self.built.get_input_embeddings()(block)
        return torch.cat([states[tap] for tap in self.taps], -1), rows

    def scores(self, ids, before):
        """[text, slot, token] without any correction and with it. `before` is each slot's token."""
        states = self.head(*self.inputs(ids, before.shape[1]))[:, self.FIRST_SLOT :]
        logits = self.built.lm_head(states)
        return logits, logits + self.correction(states, before)

    def correction(self, states, before):
        return 0

    def logits(self, tokens, path, slots):
        before = torch.full((1, slots), [*tokens, *path][-1])
        plain, corrected = (
            each[0, len(path)] for each in self.scores(torch.tensor([tokens]), before)
        )
        least = plain.topk(self.CANDIDATES or len(plain)).values[-1]
        return corrected.masked_fill(plain < least, -torch.inf)


class DFlash2(DFlash):
    CANDIDATES, CONVOLVES = 16, True

    def add_parts(self, head, hidden):
        head.candidate_selector = selector = nn.Module()
        selector.predecessor_codebook = nn.Parameter(torch.empty(tiny.VOCAB, RANK))
        selector.successor_codebook = nn.Parameter(torch.empty(tiny.VOCAB, RANK))
        selector.hidden_projection = nn.Linear(hidden, RANK, bias=False)

    def published(self, settings):
        own = {"conv_kernel_size": 2, "conv_group_size": 8}
        own |= {"selector_rank": RANK, "selector_top_k": self.CANDIDATES}
        return {"architectures": ["DFlash2DraftModel"], "dflash_config": settings | own}

    def correction(self, states, before):
        own = self.head.candidate_selector
        contexts = own.predecessor_codebook[before] * own.hidden_projection(states)
        return contexts @ own.successor_codebook.T


class DSpark(DFlash):
    """In DeepSpec's layout, with copies of the target's embeddings and output layer."""

    FIRST_SLOT, CANDIDATES = 0, 256

    def add_parts(self, head, hidden):
        head.markov_head, head.confidence_head = nn.Module(), nn.Module()
        head.markov_head.markov_w1 = nn.Embedding(tiny.VOCAB, RANK)
        head.markov_head.markov_w2 = nn.Linear(RANK, tiny.VOCAB, bias=False)
        head.confidence_head.proj = nn.Linear(hidden + RANK, 1)

    def published(self, settings):
        own = {"markov_rank": RANK, "markov_head_type": "vanilla", "num_anchors": 1}
        own |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
        return {"architectures": ["Qwen3DSparkModel"], **settings, **own}

    def tensors(self):
        ends = {"embed_tokens": self.built.get_input_embeddings(), "lm_head": self.built.lm_head}
        return super().tensors() | {
            f"{n}.weight": end.weight.data.clone() for n, end in ends.items()
        }

    def correction(self, states, before):
        return self.head.markov_head.markov_w2(self.head.markov_head.markov_w1(before))

    def confidence(self, states, before):
        both = torch.cat([states, self.head.markov_head.markov_w1(before)], -1)
        return self.head.confidence_head.proj(both)[..., 0]


class Speculators(DSpark):
    """In the layout of `speculators`, with a vocabulary of its own."""

    FIRST_SLOT, CANDIDATES = 1, None
    TOKENS = torch.arange(0, tiny.VOCAB, 2)

    def published(self, settings):
        return {
            "speculators_model_type": "dspark",
            "architectures": ["DSparkSpeculator"],
            "transformer_layer_config": self.config.to_diff_dict(),
            "aux_hidden_state_layer_ids": list(self.taps),
            "draft_vocab_size": len(self.TOKENS),
            "sample_from_anchor": False,
            "markov_rank": RANK,
            "mask_token_id": MASK,
            "block_size": self.size,
        }

    def tensors(self):
        tensors, outputs = super().tensors(), ("lm_head.weight", "markov_head.markov_w2.weight")
        tensors |= {name: tensors[name][self.TOKENS] for name in outputs}
        tensors["d2t"] = self.TOKENS - torch.arange(len(self.TOKENS))
        return tensors | {"t2d": torch.arange(tiny.VOCAB) % 2 == 0}

    def logits(self, tokens, path, slots):
        logits = super().logits(tokens, path, slots)
        return logits.masked_fill(torch.arange(tiny.VOCAB) % 2 == 1, -torch.inf)


class Pard:
    """A causal model, fed as its authors' `pard_infer.py` feeds it."""

    def __init__(self, folder, built=None, **fields):
        self.built = built or tiny.model()
        self.target, self.draft = tiny.save(self.built, folder / "target"), str(folder / "head")
        self.head = tiny.model("qwen3", seed=1, head_dim=16, pard_token=MASK, **fields)
        self.save()

    def save(self):
        tiny.save(self.head, self.draft)

    def scores(self, ids, before):
        slots = before.shape[1]
        return [self.head(nn.functional.pad(ids, (0, slots - 1), value=MASK)).logits[:, -slots:]]

    def logits(self, tokens, path, slots):
        return self.scores(torch.tensor([tokens]), torch.zeros(1, slots))[0][0, len(path)]

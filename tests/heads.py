"""Tiny trained heads, each saved as it is published, with a reference that guesses in torch."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama as llama

import families
import tiny


def randomized(module, seed=3):
    torch.manual_seed(seed)
    with torch.no_grad():
        for weights in module.parameters():
            if weights.ndim == 1:
                weights += 0.2 * torch.randn_like(weights)
            else:
                weights.normal_(std=0.1)
    return module.eval()


def _states(target, tokens):
    return target(torch.tensor([tokens]), output_hidden_states=True).hidden_states


class Mtp:
    """transformers' own MtpModel, loaded from the checkpoint by transformers' own names."""

    def __init__(self, folder, family="qwen3_5_text"):
        # MtpModel takes the class of its norms from the last layer.
        kinds = ["linear_attention", families.FULL, families.FULL]
        settings = families.FAMILIES[family] | {"layer_types": kinds}
        built = tiny.model(family, **settings)
        self.target, self.draft = tiny.save(built, folder), "self:mtp"
        hidden, donor = built.config.hidden_size, folder / "donor"
        tiny.save(tiny.model(family, seed=1, **settings), donor)
        stored = load_file(donor / "model.safetensors")
        own = {
            name.replace("model.layers.1.", "mtp.layers.0."): weights
            for name, weights in stored.items()
            if name.startswith("model.layers.1.")
        }
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            own[f"mtp.{name}.weight"] = 0.3 * torch.randn(hidden)
        own["mtp.fc.weight"] = 0.1 * torch.randn(hidden, 2 * hidden)
        path = folder / "model.safetensors"
        save_file(load_file(path) | own, path, {"format": "pt"})
        tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)
        self.built = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.built.config.num_mtp_layers = 1
        self.built.config.mtp_layer_types = [families.FULL]
        self.head = MtpModel.from_pretrained(self.built).eval()

    def logits(self, tokens, path):
        states, ids = _states(self.built, tokens[:-1])[-1], torch.tensor([[*tokens[1:], *path]])
        while True:
            count = states.shape[1]
            places = torch.arange(1, count + 1).expand(3, 1, -1)
            own = self.head.forward_layer(0, states, places, None, input_ids=ids[:, :count])
            if count == ids.shape[1]:
                return self.head.shared_head(own[0, -1])
            states = torch.cat([states, own[:, -1:]], 1)


class Assistant:
    """transformers' own, fed as its SinglePositionMultiTokenCandidateGenerator feeds it."""

    def __init__(self, folder, **settings):
        self.built = tiny.model("gemma4_text", **families.FAMILIES["gemma4_text"])
        self.target, self.draft = tiny.save(self.built, folder / "target"), str(folder / "head")
        own = {
            "hidden_size": 36, "num_hidden_layers": 2,
            "layer_types": [families.SLIDING, families.FULL],
            "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0,
        }  # fmt: skip
        text = tiny.config("gemma4_text", **families.GEMMA4 | own)
        config = transformers.Gemma4AssistantConfig(
            text_config=text, backbone_hidden_size=72, **settings
        )
        self.head = randomized(transformers.Gemma4AssistantForCausalLM(config))
        self.head.model.layers[0].layer_scalar.fill_(0.7)
        if config.use_ordered_embeddings:
            self.head.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCAB))
        self.head.save_pretrained(self.draft)

    def logits(self, tokens, path):
        ids = torch.tensor([tokens[:-1]])
        outputs = self.built(
            ids, output_hidden_states=True, return_shared_kv_states=True, use_cache=False
        )
        shared, state = dict(outputs.shared_kv_states), outputs.hidden_states[-1][:, -1:]
        window = self.built.config.sliding_window
        shared[families.SLIDING] = [each[:, :, -window:] for each in shared[families.SLIDING]]
        for token in (tokens[-1], *path):
            embedding = self.built.get_input_embeddings()(torch.tensor([[token]]))
            own = self.head(
                inputs_embeds=torch.cat([embedding, state], -1),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=shared,
            )
            state = own.last_hidden_state
        logits = own.logits[0, 0]
        unguessed = self.head.config.use_ordered_embeddings & (logits == logits.min())
        return logits.masked_fill(unguessed, -torch.inf)


class EagleModule(torch.nn.Module):
    """Of transformers' Llama parts, named as in `speculators`, to which a test holds it."""

    def __init__(self, config, outputs, taps, settings):
        super().__init__()
        self.config, self.settings, hidden = config, settings, config.hidden_size
        self.fc = torch.nn.Linear(len(taps) * hidden, hidden, bias=False)
        self.layers = torch.nn.ModuleList([llama.LlamaDecoderLayer(config, 0)])
        self.layers[0].hidden_norm = llama.LlamaRMSNorm(hidden)
        attention = self.layers[0].self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(attention, name).out_features
            setattr(attention, name, torch.nn.Linear(2 * hidden, width, bias=False))
        self.norm = llama.LlamaRMSNorm(hidden)
        self.lm_head = torch.nn.Linear(hidden, outputs, bias=False)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        if settings.get("fc_norm"):
            self.fc_norm = torch.nn.ModuleList(llama.LlamaRMSNorm(hidden) for _ in taps)
        if settings.get("norm_before_fc"):
            self.input_norm = llama.LlamaRMSNorm(len(taps) * hidden)

    def fuse(self, tapped):
        if self.settings.get("fc_norm"):
            tapped = [norm(each) for norm, each in zip(self.fc_norm, tapped, strict=True)]
        return self.fc(getattr(self, "input_norm", torch.nn.Identity())(torch.cat(tapped, -1)))

    def forward(self, embeddings, states):
        """Its logits, and its own states."""
        layer, normed = self.layers[0], self.layers[0].hidden_norm(states)
        both = torch.cat([layer.input_layernorm(embeddings), normed], -1)
        angles = self.rotary(both, torch.arange(both.shape[1])[None])
        own = normed if self.settings.get("norm_before_residual") else states
        own = own + layer.self_attn(both, position_embeddings=angles, attention_mask=None)[0]
        own = own + layer.mlp(layer.post_attention_layernorm(own))
        return self.lm_head(self.norm(own)), self.norm(own) if self.settings.get(
            "norm_output"
        ) else own


class Eagle:
    """`original` is its authors' layout, with no embeddings of its own."""

    def __init__(self, folder, *, original, taps=None, outputs=100, built=None, **settings):
        self.built = built or tiny.model(num_hidden_layers=7)
        self.target, self.draft = tiny.save(self.built, folder / "target"), str(folder / "head")
        self.taps, self.original = taps or [2, 3, 4], original
        config = copy.deepcopy(self.built.config)
        config.num_hidden_layers = 1
        self.head = randomized(EagleModule(config, outputs, self.taps, settings))
        self.tokens = torch.randperm(tiny.VOCAB)[:outputs].sort().values
        self.embeddings = self.built.model.embed_tokens.weight.detach() * (1 if original else -1)
        stored = config.to_diff_dict()
        if original:
            nested = {"eagle_aux_hidden_state_layer_ids": taps and [tap - 1 for tap in taps]}
            stored |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": nested}
        else:
            method = {"proposal_type": "greedy", "speculative_tokens": 3}
            stored = {
                "speculators_model_type": "eagle3",
                "transformer_layer_config": stored,
                "eagle_aux_hidden_state_layer_ids": taps,
                "speculators_config": {
                    "algorithm": "eagle3",
                    "default_proposal_method": "greedy",
                    "proposal_methods": [method],
                    "verifier": {
                        "name_or_path": self.target,
                        "architectures": ["LlamaForCausalLM"],
                    },
                },
            }
        Path(self.draft).mkdir()
        stored |= settings | {"draft_vocab_size": outputs}
        Path(self.draft, "config.json").write_text(json.dumps(stored))
        self.save()

    def save(self, without=()):
        tensors = dict(self.head.state_dict())
        tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
        tensors["t2d"] = torch.isin(torch.arange(tiny.VOCAB), self.tokens)
        if self.original:
            tensors = {name.replace("layers.0", "midlayer"): t for name, t in tensors.items()}
        else:
            tensors["embed_tokens.weight"] = self.embeddings
        kept = {name: tensor for name, tensor in tensors.items() if name not in without}
        save_file(kept, Path(self.draft, "model.safetensors"), {"format": "pt"})

    def tapped(self, tokens):
        states = _states(self.built, tokens)
        return [states[tap] for tap in self.taps]

    def logits(self, tokens, path):
        """In float64, since down a long path float32's own errors would near the tests' bound."""
        head, tapped = copy.deepcopy(self.head).double(), self.tapped(tokens[:-1])
        states, ids = head.fuse([each.double() for each in tapped]), [*tokens[1:], *path]
        while True:
            logits, own = head(self.embeddings[ids[: states.shape[1]]][None].double(), states)
            if states.shape[1] == len(ids):
                unguessed = logits.new_full([tiny.VOCAB], -torch.inf)
                return unguessed.scatter(0, self.tokens, logits[0, -1])
            states = torch.cat([states, own[:, -1:]], 1)

"""Tiny random models, built and saved by transformers."""

import copy
import json

import numpy as np
import peft
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from foretell.backends.native.model import NativeModel, new_processor
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.core.protocols import Step
from foretell.core.tree import Tree

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START, END, VOCAB = 256, 257, 272
TEXT = "one two three, one two four, one two three, one two"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[{{ speaker | default('assistant') }}]{% endif %}"
)
# No size is a multiple of a vector or a panel, so every kernel meets a ragged edge.
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 300,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
QWEN_VISION = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2,
    "out_hidden_size": 72, "num_position_embeddings": 4, "deepstack_visual_indexes": [0],
}  # fmt: skip


def tokenizer(*, reverse=False, template=TEMPLATE):
    """One token for each byte. It adds a start token, and so does its chat template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def config(family="llama", **settings):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | settings))


def model(family="llama", seed=0, **settings):
    own = config(family, **settings)
    if not family.startswith("qwen3_vl"):
        return built_from(own, seed)
    # transformers has no class that writes text without the vision tower.
    whole = transformers.AutoConfig.for_model(
        family.removesuffix("_text"), text_config=own.to_dict(), vision_config=dict(QWEN_VISION)
    )
    return built_from(whole, seed, transformers.AutoModelForImageTextToText)


def train(module, loss, batch, steps):
    """The rate falls to nothing, or a processor's rounding may end it on a spike of the loss."""
    optimizer = torch.optim.Adam(module.parameters(), 4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(batch()).backward()
        optimizer.step()
        schedule.step()


def built_from(config, seed=0, loader=transformers.AutoModelForCausalLM):
    torch.manual_seed(seed)
    # Only the eager attention applies a soft cap.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    built = loader.from_config(config, dtype=torch.float32, attn_implementation=attention).eval()
    scalars = [
        each
        for name, each in built.named_buffers()
        if name.endswith(("layer_scalar", "expert_bias", "correction_bias"))
    ]
    with torch.no_grad():
        for weights in (*built.parameters(), *scalars):
            # Norms start at 1 and biases at 0, which would hide a slip.
            if weights.ndim == 1 or not weights.any():
                weights += 0.2 * torch.randn_like(weights)
    return built


def blurred(original, amount=0.08):
    """A draft that is right often, but not always."""
    torch.manual_seed(1)
    draft = copy.deepcopy(original)
    with torch.no_grad():
        for weights in draft.parameters():
            weights += amount * weights.std() * torch.randn_like(weights)
    return draft


def save(built, folder, dtype=torch.float32, words=None, **options):
    copy.deepcopy(built).to(dtype).save_pretrained(folder, **options)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)


def save_mirrored(built, folder):
    """The same model with its bytes in reverse order, so that ids passed across would all miss."""
    mirrored = copy.deepcopy(built)
    for table in (mirrored.lm_head.weight, mirrored.model.embed_tokens.weight):
        table.data[:256] = table.data[:256].flip(0)
    return save(mirrored, folder, words=tokenizer(reverse=True))


def transpose_experts(built, folder):
    stored = {
        name: weights.mT.contiguous() if ".experts." in name else weights
        for name, weights in built.state_dict().items()
    }
    save_file(stored, folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_logits(built, tokens):
    with torch.no_grad():
        return built(torch.tensor([tokens])).logits[0].float().numpy()


def reference_tokens(built, tokens, count, **options):
    """What transformers generates greedily."""
    ids = torch.tensor([tokens])
    out = built.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
        **options,
    )
    return out[0, len(tokens) :].tolist()


def chain_logits(runner, tokens):
    step = Step(runner.new_cache(), Tree.chain(tokens), len(tokens))
    return np.asarray(runner.forward([step])[0].values)


def native(folder, format=None, threads=2, **options):
    checkpoint = Checkpoint(Folder.find(folder))
    return NativeModel.load(checkpoint, new_processor(threads), format, **options)


def adapted(folder, base=None, **settings):
    """`base` with a random LoRA, which is saved in `folder`."""
    base = base or model()
    base.name_or_path = "someone/base"
    built = peft.get_peft_model(base, peft.LoraConfig(r=5, task_type="CAUSAL_LM", **settings))
    for name, weights in built.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weights, std=0.05)
    built.save_pretrained(folder, save_embedding_layers="lm_head" in settings["target_modules"])
    return built.eval()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def assert_speculated(result):
    assert 0 < result.stats.accepted < result.stats.drafted

"""GGUF files of random weights under llama.cpp's names, for tests that compare two layouts."""

import gguf
import numpy as np

import foretell

import ggufs
import tiny

_RANDOM = np.random.default_rng(0)
SIZES = {
    "block_count": 1, "context_length": 512, "embedding_length": 64, "feed_forward_length": 64,
    "attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
}  # fmt: skip


def values(*shape):
    """Vectors are near 1, as norms are."""
    return np.float32(0.2 * _RANDOM.standard_normal(shape) + (len(shape) == 1))


def weights(prefix="", **shapes):
    return {f"{prefix}{name}.weight": values(*np.atleast_1d(size)) for name, size in shapes.items()}


def block(index, *, attends=True, **shapes):
    """Llama's, with `shapes` added. None takes one out."""
    usual = {"attn_norm": 64, "ffn_norm": 64}
    usual |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (64, 64))
    if attends:
        usual |= {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64)}
        usual |= {"attn_output": (64, 64)}
    return weights(f"blk.{index}.", **{name: s for name, s in (usual | shapes).items() if s})


ENDS = weights(token_embd=(tiny.VOCAB, 64), output=(tiny.VOCAB, 64), output_norm=64)
LLAMA = ENDS | block(0)

QWEN_NORMS = {"ffn_norm": None, "post_attention_norm": 64}
GATED = QWEN_NORMS | {"attn_q": (128, 64), "attn_q_norm": 32, "attn_k_norm": 32}
_DELTA = {
    "attn_qkv": (128, 64), "attn_gate": (64, 64), "ssm_alpha": (4, 64), "ssm_beta": (4, 64),
    "ssm_conv1d": (128, 4), "ssm_norm": 16, "ssm_out": (64, 64),
}  # fmt: skip
QWEN35 = ENDS | block(0, attends=False, **QWEN_NORMS, **_DELTA) | block(1, **GATED)
QWEN35 |= {"blk.0.ssm_a": -values(4), "blk.0.ssm_dt.bias": values(4)}
QWEN35_SIZES = {
    "block_count": 2, "rope.dimension_count": 8, "ssm.conv_kernel": 4, "ssm.state_size": 16,
    "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 64,
}  # fmt: skip


def mtp_head(index=2):
    """Qwen3.5's tensors for one, and the metadata of a file that holds them."""
    own = weights(f"blk.{index}.nextn.", eh_proj=(64, 128), enorm=64, hnorm=64, shared_head_norm=64)
    sizes = QWEN35_SIZES | {"block_count": index + 1, "nextn_predict_layers": 1}
    return block(index, **GATED) | own, sizes


def write(path, tensors=None, architecture="llama", own=(), vocabulary=(), template=tiny.TEMPLATE):
    """`own` and `vocabulary` change the metadata, and None takes a key out."""
    tokens = tiny.tokenizer().convert_ids_to_tokens(range(258))
    padding = [f"[PAD{token}]" for token in range(258, tiny.VOCAB)]
    words = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens + padding}
    words |= {"token_type": [1] * 256 + [3, 3] + [5] * len(padding)}
    words |= {"bos_token_id": tiny.START, "eos_token_id": tiny.END} | dict(vocabulary)
    metadata = {f"{architecture}.{key}": value for key, value in (SIZES | dict(own)).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (metadata | {"tokenizer.chat_template": template}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, each in (tensors or LLAMA).items():
        writer.add_tensor(name, each)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def split(built, folder, name="m-Q4_K_M"):
    """A transformers model in several files. Returns them."""
    folder.mkdir(exist_ok=True, parents=True)
    ggufs.save(built, folder / f"{name}.gguf", split_max_tensors=15, small_first_shard=True)
    return sorted(folder.glob(f"{name}-*.gguf"))


def logprobs(model, prompt="The tide comes in twice a day. " * 3):
    with foretell.load(model, draft=None, threads=1) as llm:
        return llm.generate(prompt, max_tokens=4, ignore_eos=True, logprobs=True).logprobs


def guesses(model, draft):
    """The probabilities that a draft gives its guesses."""
    drafter = foretell.DraftModel(str(draft), weights="f32", gamma=3)
    with foretell.load(model, draft=drafter, backend="native", threads=1) as llm:
        trace = llm.generate(
            tiny.random_tokens(30), max_tokens=8, ignore_eos=True, trace=True
        ).trace
    chances = [guess.draft_probability for each in trace for guess in each.guesses]
    assert len(chances) > 9
    return chances

"""Fields that would change the answer and are not implemented, so that a request is refused."""

from collections.abc import Mapping

from foretell.core.errors import ForetellError

Neutrals = Mapping[str, tuple[object, ...]]  # for each field, the values at which it does nothing

_LLAMA_SAMPLERS = ["top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

# From OpenAI's and Anthropic's APIs, vLLM, llama.cpp and others. A field that a route declares is
# never looked up here, so this also refuses one route's fields on another.
NEUTRALS: Neutrals = {
    # Sampling.
    **dict.fromkeys(("n", "n_cmpl", "best_of", "tfs", "tfs_z", "typical_p"), (1,)),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "mirostat_mode"), (0,)),
    **dict.fromkeys(("smoothing_factor", "top_a", "xtc_probability"), (0,)),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors", "lora"), ()),
    **dict.fromkeys(("adaptive_target", "top_n_sigma"), (-1, 0)),
    "use_beam_search": (False,),
    "samplers": (  # llama.cpp's default orders, which its clients send unasked
        ["dry", *_LLAMA_SAMPLERS],
        ["penalties", "dry", *_LLAMA_SAMPLERS],
        ["penalties", "dry", "top_n_sigma", *_LLAMA_SAMPLERS],
    ),
    # The prompt.
    **dict.fromkeys(("system", "instructions", "documents", "suffix", "prompt_embeds"), ()),
    **dict.fromkeys(("chat_template", "truncate_prompt_tokens", "context_management"), ()),
    **dict.fromkeys(("add_special_tokens", "continue_final_message"), (False,)),
    "compaction": (),
    # Tools.
    **dict.fromkeys(("tools", "functions", "mcp_servers", "container", "web_search_options"), ()),
    # Reasoning.
    **dict.fromkeys(("reasoning", "thinking"), ({},)),
    **dict.fromkeys(("reasoning_effort", "think", "enable_thinking"), ()),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), (-1,)),
    "thinking_token_budget": (),
    # The answer's form, and its end.
    **dict.fromkeys(("audio", "moderation", "guided_whitespace_pattern", "structural_tag"), ()),
    **dict.fromkeys(("echo", "include_stop_str_in_output", "grammar_lazy"), (False,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "n_probs", "min_tokens", "n_indent"), (0,)),
    **dict.fromkeys(("prompt_logprobs", "stop_token_ids"), ()),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "t_max_predict_ms": (-1, 0),
    "verbosity": ("medium",),
}


def refuse_unimplemented(given: Mapping[str, object], neutrals: Neutrals, within: str = "") -> None:
    """Null, an empty string and an empty list are neutral in any field."""
    names = [
        within + name
        for name, values in neutrals.items()
        if given.get(name) not in (None, "", [], *values)
    ]
    if names:
        raise ForetellError(
            f"not implemented on this route, and would change the answer: {', '.join(names)}"
        )

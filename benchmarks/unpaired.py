"""Suites for drafts that do not share the target's tokenizer."""

from collections.abc import Iterable
from typing import Any

from engines import SMALL, UNPAIRED, LlamaServer, Worker
from suites import AUTO, Setup, against
from timing import Case, Contender, compare
from transformers import AutoTokenizer

# Model-written. The general draft can guess little of their answers.
HARD = {
    "Chinese": "请解释为什么天空是蓝色的。",
    "Chinese story": "写一个关于灯塔守护人的小故事。",
    "Hindi": "बारिश कैसे होती है, सरल शब्दों में समझाइए।",
    "digits": "Write 120 random digits on one line, and nothing else.",
}


def rendered(cases: Iterable[Case], *, thinking: bool) -> list[Case]:
    tokenizer = AutoTokenizer.from_pretrained(UNPAIRED)

    def tokens(text: str) -> list[int]:
        chat = [{"role": "user", "content": text}]
        settings = {"add_generation_prompt": True, "enable_thinking": thinking}
        return tokenizer.apply_chat_template(chat, **settings)["input_ids"]

    return [case._replace(prompt=tokens(case.text)) for case in cases]


def run(setup: Setup, contenders: list[Contender], cases: Iterable[Case], **settings: Any) -> Any:
    warm_up, *timed = rendered([setup.tuning[0], *cases], thinking=settings.get("thinking", False))
    return compare(contenders, timed, warm_up, settings.get("count", setup.count))


def options(*, thinking: bool = False) -> dict[str, Any]:
    """With thinking on, it samples as its generation config says."""
    greedy = {} if thinking else {"temperature": 0}
    return {"chat_template_kwargs": {"enable_thinking": thinking}, **greedy}


def no_sibling(setup: Setup) -> Any:
    engine, plain = setup.foretell(model=UNPAIRED), "3B plain"
    contenders = [
        Contender(plain, engine, options()),
        against(plain, "3B lookup", engine, options() | {"draft": ["lookup"]}),
        against(plain, "3B default", engine, options() | AUTO),
    ]
    return run(setup, contenders, setup.cases)


def no_sibling_thinking(setup: Setup) -> Any:
    engine, plain, own = setup.foretell(model=UNPAIRED), "3B thinking plain", options(thinking=True)
    contenders = [Contender(plain, engine, own), against(plain, "3B thinking", engine, own | AUTO)]
    return run(setup, contenders, setup.cases, thinking=True)


def shortest(setup: Setup, count: int) -> list[Case]:
    """The peers read a prompt slowly."""
    return sorted(setup.cases, key=lambda case: len(case.prompt))[:count]


def no_sibling_llama(setup: Setup) -> Any:
    """llama.cpp refuses a draft with another tokenizer. Both of its other settings run."""
    base = "3B, beside llama.cpp"
    contenders = [Contender(base, setup.foretell(model=UNPAIRED), options() | AUTO)]
    for flags in ("", "--spec-type ngram-simple"):
        server = setup.start(LlamaServer(setup.peers, "bf16", flags, model="unpaired"))
        contenders.append(Contender(f"3B llama.cpp {flags or 'plain'}", server, base=base))
    return run(setup, contenders, shortest(setup, len(setup.cases) // 2))


def no_sibling_transformers(setup: Setup) -> Any:
    base = "3B, beside transformers"
    contenders = [Contender(base, setup.foretell(model=UNPAIRED), options() | AUTO)]
    engine = setup.start(Worker("transformers", model=UNPAIRED, draft=SMALL))
    settings = {
        "plain": {},
        "assistant": {"assistant": {}},
        "lookup": {"prompt_lookup_num_tokens": 10},
    }
    for name, own in settings.items():
        greedy = own | {"do_sample": False}
        contenders.append(Contender(f"3B transformers {name}", engine, greedy, base))
    return run(setup, contenders, shortest(setup, len(setup.cases) // 6))


def unrelated(setup: Setup) -> Any:
    engine, plain = setup.foretell(), "plain, beside GPT-2"
    drafted = {"draft": ["openai-community/gpt2"]}
    return setup.compare(
        Contender(plain, engine), against(plain, "drafted by GPT-2", engine, drafted)
    )


def hard_text(setup: Setup) -> Any:
    engine, results = setup.foretell(model=UNPAIRED), {}
    for count in (setup.count, 16):
        plain = f"hard text, {count} tokens, plain"
        drafted = against(
            plain, f"hard text, {count} tokens", engine, options() | AUTO | {"forget": True}
        )
        cases = [Case(task, [], text) for task, text in HARD.items()]
        suite = run(setup, [Contender(plain, engine, options()), drafted], cases, count=count)
        results |= suite["contenders"]
    return suite | {"contenders": results}


SUITES = (
    no_sibling,
    no_sibling_thinking,
    no_sibling_llama,
    no_sibling_transformers,
    unrelated,
    hard_text,
)

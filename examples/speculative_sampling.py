"""A small model samples ahead, and the target checks it with the ratio test.

python examples/speculative_sampling.py [TARGET DRAFT]
"""

import sys

import foretell

target, small = sys.argv[1:] or ("openai-community/gpt2", "distilbert/distilgpt2")
runs = {
    "target alone": (target, None),
    "draft alone": (small, None),
    "speculative": (target, foretell.DraftModel(small, gamma=4)),
}
for name, (model, draft) in runs.items():
    with foretell.load(model, draft=draft) as llm:
        out = llm.generate(
            "The old lighthouse keeper opened the door and",
            max_tokens=40,
            temperature=0.8,
            top_k=50,
            top_p=0.9,
            seed=1,
            ignore_eos=True,
            verify="rejection",
        )
    print(f"{name}: {out.stats.tokens_per_second:.1f} tokens/s\n  {out.text!r}")
print(f"{out.stats.accepted} of {out.stats.drafted} drafted tokens accepted")

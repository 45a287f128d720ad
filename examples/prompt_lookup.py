"""With no second model: copy what followed the last two tokens when they last occurred.

python examples/prompt_lookup.py [MODEL]
"""

import sys

import foretell

(model,) = sys.argv[1:] or ("HuggingFaceTB/SmolLM2-1.7B-Instruct",)
text = "The ferry leaves the north pier at nine, and teh last one comes back at six in the evening."
chat = [{"role": "user", "content": f"Correct the spelling in this sentence:\n\n{text}"}]
with foretell.load(model, draft=None) as llm:
    for draft in (None, foretell.Lookup(ngram=2, length=3)):
        out = llm.generate(chat, max_tokens=60, ignore_eos=True, draft=draft)
        print(
            f"{draft}: {out.stats.decode_seconds:.2f} s, {out.stats.tokens_per_second:.1f} tokens/s"
        )
print(f"{out.text!r}\n{out.stats.accepted} of {out.stats.drafted} drafted tokens accepted")

"""Every constant of the drafting policy. `benchmarks/replay.py` measures a change to any of them.

A "pass" as a unit of time is one pass of the target with no draft.
"""

# The bound on regret. Shares are of the time that plain decoding would take for the request.

MODEL_ALLOWANCE = 0.04
"""Share that a request's draft models may lose between them. With the next, it stays under 5%."""

LOOKUP_ALLOWANCE = 0.005
"""Share that a drafter with no model may lose. Its guesses cost only their rows."""

TOKENS_AHEAD = 64
"""Tokens still to come whose allowance may be spent now, if recent answers were that long. Without
it, a good draft would be switched off by its first few wrong guesses."""

MEMORY_ANSWERS = 3.0
"""Answers over which their length is averaged."""

CREDIT_PASSES = 2.0
"""Passes that a draft may lose on top of that while it is right in over a third of its rounds,
since such a draft will soon win the loss back."""

PREFILL_SHARE = 0.5
"""Share of its balance that a draft may spend on prefill. The rest pays for its first guesses, and
for a prefill that takes longer than expected."""

PAYBACK = 4.0
"""Times over that a draft's savings, up to `max_tokens`, must be able to repay its prefill. Most of
what it needs is in a few hundred tokens, so only a long answer repays a wide window."""

HEAD_SHARE = 0.5
"""Share of a draft's window that is the start of a text too long for it. The instructions are
there, and so is most of what a summary copies."""

LEAST_WINDOW = 48
"""Tokens. A draft that can afford to read fewer would guess too badly to be judged."""

MOST_WINDOW = 2048
"""Tokens that a draft model sees at most; it then starts anew with half as many. Past this, a
small model's keys and values are a third of what each of its steps reads."""

# What time and a step of a draft model are worth.

HIT_RATE = 0.7
"""Chance that a step finds a token that the tree lacks. Learning it gained under 2%, even for an
unrelated draft, since the chances in the tree are calibrated."""

MEMORY_ROUNDS = 8.0
"""Rounds over which the current rate of tokens is averaged."""

STALE_ROUNDS = 256
"""Rounds without a step after which a draft's costs are halved: a busy machine may have made
them too high, and an idle draft would never be timed again."""

# Trees.

MOST_ROWS = 96
"""Rows in a tree whose size the policy chooses. Longer copies gain almost nothing more."""

LEAST_CHANCE = 0.015
"""Chance below which a guess is dropped even where rows are free, since Python's time is not."""

PRICED_ROWS = 4
"""Rows over which the price of the next one is averaged, since kernels' costs rise in steps."""

# Calibration, in units of precision: one over the variance of a correction in log odds.

PRIOR_PRECISION = 2.0
"""Before any evidence: a drafter's own odds are trusted to about a factor of two."""

MOST_PRECISION = 40.0
"""About 200 guesses' worth, so that a correction can follow a change of subject."""

# Timing.

TIMING_NOISE = 0.08
"""Share by which one timing is off, on a shared machine."""

SPEED_DRIFT = 0.03
"""Share by which the machine's speed moves from one pass to the next."""

STALL_RATIO = 3.0
"""A pass this many times slower than expected is ignored, unless the next one is too."""

# Prefill.

CHUNK_SECONDS = 0.5
"""Time for one chunk of prompt. It bounds the wait of other requests, and of Ctrl-C."""

CHUNK_PASSES = 3
"""Passes that a chunk may take if that is longer, or a slow model would mostly reread weights."""

CHUNK_ROWS = range(12, 193, 12)
"""Sizes of a chunk, in rows: multiples of the kernels' tiles."""

LEAST_SHARED = 24
"""Tokens that two new prompts must share for one to wait for the other's cache. Fewer cost less
than the extra pass."""

CHECKPOINT_TOKENS = 576
"""Tokens of prompt between the saved states of a recurrent model: three of the largest chunks."""

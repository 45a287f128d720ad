"""The drafting policy's constants, each with what a change to it did.

A share of speed is from `python -m benchmarks replay --vary core.tuning.NAME=VALUE`, with
SmolLM2-1.7B on two cores with AVX2. Its noise is about 1%. "Tests" are tests/engine/test_policy.py.
"""

# What a drafter has shown: the chance that it gave its best guess, and whether that was right.
MEMORY_GUESSES = 64  # 12 lets bad luck idle a good draft, and loses 5%; 200 gains nothing
TRUSTED_GUESSES = 2 * ((0.9, 1.0), (0.6, 1.0), (0.3, 0.0))  # with one, early misses idle it (tests)

# The same for each slot of a block.
MEMORY_BLOCKS = 32  # which hold about as many best guesses
TRUSTED_SLOT = 0.75  # the chance that each further slot is right, in the blocks that it starts with
TRUSTED_BLOCKS = 3  # with one, early misses idle it
PARD_SLOTS = 12  # its authors' default. It has no limit of its own, so a `gamma` may be longer

# Trying again.
RETRY_SHARE = 0.01  # of the time, for each drafter; 0.03 breaks the bound on regret (tests)
TRIAL_STEPS = 6  # saved up for before it prefills; with none it recovers late (tests)
HIGHEST_FLOOR = 0.7  # past which it is not tried; or a full batch would pay the share (tests)

# A draft's window, in tokens.
LEAST_WINDOW = 128  # 48 loses 2%; 192 gains on long answers what it loses on short ones
PAYBACK = 12.0  # times over that its savings must repay a wider one; 3 loses 1%
MOST_WINDOW = 2048  # a step of the 135M then reads half as much again; 512 and 8,192 are level
HEAD_SHARE = 0.5  # that is the start of the text; 0 and 0.8 are within the noise
DRAFT_CHUNK = 192  # prefilled in one round; 48 loses 2%
RIDING_ROWS = 12  # of lag that a step runs along with its nodes; 3 is within the noise

# The running averages in a round's prices.
MEMORY_ROUNDS = 8.0  # for the rate of tokens; plain decoding's rate in its place loses 2%
MEMORY_ANSWERS = 3.0  # for the length of an answer; without it one-word answers lose time (tests)
ANSWER_TOKENS = 256.0  # that length, before any answer; 64 and 1,000 are level

# Trees. These bind only where rows are nearly free, so their figures are for 16 cores.
MOST_ROWS = 96  # 8 loses 3%
LEAST_CHANCE = 0.015  # of a guess that is kept; 0.06 loses 3%, and 0.005 gains under 1%

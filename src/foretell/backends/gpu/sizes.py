"""The sizes on which Python and the shaders agree."""

THREADS = 256  # in a workgroup, which is all that WebGPU promises. Also a span of attention
TILE = 8  # rows for which a product unpacks its weights once
MOST_ROWS = 256  # in one submission; a larger pass takes several
MOST_EXPERTS = 1024  # with a shared one
MOST_CHOICES = 16  # of experts by one row, with a shared one
BUCKETS = 1024  # into which a row of logits is summarized
NONE = 0xFFFFFFFF  # in place of a slot or a row
ACTIVATIONS = ("silu", "gelu_tanh")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple

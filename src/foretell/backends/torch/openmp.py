"""On the CPU, OpenMP keeps idle helpers for every thread that has run torch.

Once they outnumber the cores, GNU's runtime puts them to sleep between operations, and a small
model takes 70% longer. So a thread that hands the work to another lets go of its own.
"""

import os

import torch

from foretell.core.system import c_function

_SOFT = 1  # omp_pause_soft: settings are kept, and the helpers come back when they are needed
_PROCESS = os.getpid()
_pause = c_function("omp_pause_resource_all")


def release_helpers() -> None:
    # A forked child would wait for ever on helpers that only its parent has. To have loaded a
    # model of its own, such a child must be running torch on one thread.
    if _pause and torch.get_num_threads() > 1 and os.getpid() == _PROCESS:
        _pause(_SOFT)

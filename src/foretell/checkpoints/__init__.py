"""Hub ids and folders, their tensors, and adapters."""

import logging

# On import without torch, transformers says that models are unavailable. Here they are not.
logging.getLogger("transformers").addFilter(
    lambda record: not str(record.msg).startswith("PyTorch was not found")
)

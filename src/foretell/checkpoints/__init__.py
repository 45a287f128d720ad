"""Hub ids and folders, their tensors, and adapters."""

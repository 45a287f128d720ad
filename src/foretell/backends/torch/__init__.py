"""Any transformers model, on any torch device."""

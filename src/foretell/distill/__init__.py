"""Teaches a draft to follow its target: the target answers prompts, and a LoRA learns from that."""

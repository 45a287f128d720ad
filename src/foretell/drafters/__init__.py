"""Guessing the next tokens."""

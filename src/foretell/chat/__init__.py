"""Conversations: messages into a prompt, and tokens into reasoning, content and calls."""

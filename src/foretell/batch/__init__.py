"""A file of prompts into a file of answers."""

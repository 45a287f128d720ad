"""Drafters side by side, in one run."""

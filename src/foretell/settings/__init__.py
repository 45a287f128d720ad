"""The types in which a user says what to load, what to draft with, and how to generate."""

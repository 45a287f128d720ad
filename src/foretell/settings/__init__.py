"""The types in which a user says what to draft with, and how to generate."""

"""The public functions and classes, and the names that become objects."""

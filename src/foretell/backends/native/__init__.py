"""The C++ engine, for the families in `families.py` on a CPU."""

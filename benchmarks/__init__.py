"""A regular package, or another of this name that is installed would be found first."""

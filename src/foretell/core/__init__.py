"""What every other part shares: trees, sampling, protocols and errors."""

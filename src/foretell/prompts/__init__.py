"""Files of prompts, read the same way for batch, bench and distill."""

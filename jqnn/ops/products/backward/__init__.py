"""Products of a training step in 8 bits."""

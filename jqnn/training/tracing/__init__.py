"""Finding the layers and tensors of a plan in a trace for training, and running that trace."""

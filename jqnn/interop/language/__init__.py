"""What the writers of language models share: the zoo's models as named NumPy tensors."""

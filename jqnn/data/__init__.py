"""Batches from iterables, arrays and folders of pictures."""

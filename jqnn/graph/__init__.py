"""Models as small graphs of jqnn's own ops: reading, rewriting, running and saving them."""

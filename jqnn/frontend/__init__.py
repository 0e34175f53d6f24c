"""From any JAX model and its batches to a graph."""

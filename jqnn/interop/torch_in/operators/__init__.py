"""PyTorch's operators, as functions that JAX can trace."""

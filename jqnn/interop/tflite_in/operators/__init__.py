"""TFLite's operators, as functions that JAX can trace."""

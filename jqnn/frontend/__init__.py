"""Tracing any JAX model into a graph."""

"""The workloads of `speed.py`, and one module for each library that runs them."""

"""Forms that only a CPU runs."""

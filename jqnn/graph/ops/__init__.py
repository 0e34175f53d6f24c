"""The graph's ops. `graph.run.OPS` joins their rows into one table."""

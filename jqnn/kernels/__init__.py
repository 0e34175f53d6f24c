"""Integer arrays in, exact int32 sums out. Every form of a kernel returns the same integers."""

"""The computation that the NNX and Linen layers share. Those only hold the arrays."""

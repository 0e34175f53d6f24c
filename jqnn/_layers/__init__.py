"""What the NNX and Linen layers share: everything but the holding of arrays."""

# The default. It starts from static int8, measures the result against the float model, and repairs
# the layers that lose the most accuracy.
repair: all
samples: auto

# Starts from static int8, measures the result, and repairs the layers that cost the most accuracy.
repair: all
samples: auto

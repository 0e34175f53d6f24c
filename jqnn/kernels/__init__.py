"""Matrix products, convolutions, pools and sorts on plain arrays.

A kernel has several forms: implementations for different shapes and platforms, which return the
same integers. Their barriers and reshapes steer XLA's fusion, so measure before removing one.
"""

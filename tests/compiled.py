"""Looking into compiled programs."""

import re

import jax


def contraction_operands(function, *args):
    """The operand types of each convolution and matmul that XLA has compiled."""
    text = jax.jit(function).lower(*args).compile().as_text()
    types = dict(re.findall(r"%([\w.-]+) = (\w+)\[", text))
    calls = re.findall(r" (?:convolution|dot)\(%([\w.-]+), %([\w.-]+)\)", text)
    return [(types[a], types[b]) for a, b in calls]

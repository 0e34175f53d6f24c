"""What the tests of quantized trees share."""

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

import jqnn
from jqnn import QTensor


def is_codes(x):
    return isinstance(x, QTensor)


def reals(tree, dtype=np.float32):
    """The float tree that a quantized one stands for."""
    return jax.tree.map(
        lambda x: jqnn.dequantize(x, dtype) if is_codes(x) else x, tree, is_leaf=is_codes
    )


def coded(tree):
    """Its `QTensor`s, by their paths."""
    pairs = jax.tree.leaves_with_path(tree, is_codes)
    return {jax.tree_util.keystr(p, simple=True, separator="/"): x for p, x in pairs if is_codes(x)}


def floats(rng, *shape):
    return jax.numpy.asarray(rng.normal(size=shape), np.float32)


def assert_close(found, wanted, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(np.nan_to_num(b)).max())


def steps(jaxpr):
    """Every equation, however deeply it is nested. jqnn's own primitives stay closed."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for nested in core.jaxprs_in_params(eqn.params):
            yield from steps(nested)


def largest_floats(function, *args):
    """The size of the largest float array that the results of the function depend on."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    eqns = steps(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])
    types = (var.aval for eqn in eqns for var in eqn.outvars if hasattr(var.aval, "dtype"))
    return max(t.size for t in types if t.dtype in ("float32", "bfloat16", "float16"))

"""Building quantized PyTorch modules, and comparing them with their imports.

Like the importer, this gets PyTorch only on use.
"""

import contextlib

import jax
import numpy as np
import pytest

from jqnn import QTensor
from jqnn.interop.torch_in import from_torch, tensor_from_torch, tensor_to_torch
from jqnn.interop.torch_in.steps import leaves, mapped
from jqnn.interop.torch_in.tensors import pytorch

DEPRECATIONS = pytest.mark.filterwarnings(
    "ignore:.*quantiz.*deprecated",
    "ignore:(?s).*torch.ao.quantization is deprecated",
    "ignore:.*reduce_range will be deprecated",
)


@contextlib.contextmanager
def under(engine):
    """With one thread, since each thread's share of a tensor ends in a scalar loop."""
    torch = pytorch()
    before, threads = torch.backends.quantized.engine, torch.get_num_threads()
    torch.backends.quantized.engine = engine
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        yield engine
    finally:
        torch.backends.quantized.engine = before
        torch.set_num_threads(threads)


def module_of(function, **members):
    """A module in evaluation mode whose `forward` is `function(self, ...)`."""
    module = type("Model", (pytorch().nn.Module,), {"forward": function})()
    for name, member in members.items():
        setattr(module, name, member)
    return module.eval()


def codes(*shape, scale=0.05, zero_point=61, highest=255, dtype="uint8"):
    torch = pytorch()
    values = torch.randint(np.iinfo(dtype).min, highest + 1, shape, dtype=getattr(torch, dtype))
    return torch._make_per_tensor_quantized_tensor(values, float(np.float32(scale)), zero_point)


def converted_fx(module, x):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    mapping = get_default_qconfig_mapping(pytorch().backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(module.eval(), mapping, (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)


def converted_eager(module, x, fused=()):
    ao = pytorch().ao.quantization
    module = ao.fuse_modules(module.eval(), fused) if fused else module.eval()
    module.qconfig = ao.get_default_qconfig(pytorch().backends.quantized.engine)
    prepared = ao.prepare(module)
    prepared(x)
    return ao.convert(prepared)


def to_jax(tree):
    return mapped(lambda t: tensor_from_torch(t) if t.is_quantized else t.detach().numpy(), tree)


def to_torch(x):
    return tensor_to_torch(x) if isinstance(x, QTensor) else pytorch().tensor(np.asarray(x))


def pairs(qmodel, module, *inputs):
    """Each output's name, jqnn's array and PyTorch's. Quantized tensors give their codes."""
    with pytorch().no_grad():
        expected = to_jax(module(*mapped(lambda t: t.clone(), inputs)))
    found = qmodel(*to_jax(inputs))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    both = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    for (path, a), b in both:
        name = jax.tree_util.keystr(path)
        assert a.shape == b.shape, name
        assert a.dtype == jax.dtypes.canonicalize_dtype(b.dtype), name
        yield name, np.asarray(a), np.asarray(b)


def assert_same(qmodel, module, *inputs):
    for name, found, expected in pairs(qmodel, module, *inputs):
        np.testing.assert_array_equal(found, expected, name)


def assert_close(qmodel, module, *inputs):
    """Floats to their rounding, and codes to one step in a few places."""
    for name, found, expected in pairs(qmodel, module, *inputs):
        if found.dtype.itemsize == 1 and found.dtype != bool:
            steps = np.abs(found.astype(int) - expected)
            assert steps.max() <= 1, name
            assert steps.mean() < 0.1, name
        else:
            np.testing.assert_allclose(found, expected, 1e-5, 1e-5, err_msg=name)


def check(module, *inputs, compare=assert_same, **options):
    """Imports with two examples, and compares on all."""
    qmodel = from_torch(module, *mapped(lambda t: t[:2], inputs), **options)
    assert all(len(t) != 2 for t in leaves(inputs)), "the batch size should be a new one"
    compare(qmodel, module, *inputs)
    return qmodel

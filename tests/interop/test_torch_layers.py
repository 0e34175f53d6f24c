"""The layers with packed weights, beside PyTorch's own."""

import functools

import numpy as np
import pytest

from tests.interop.torch_cases import DEPRECATIONS, assert_close, check, codes, module_of, under

torch = pytest.importorskip("torch")
nn = torch.nn
nnq, fused = torch.ao.nn.quantized, torch.ao.nn.intrinsic.quantized
pytestmark = DEPRECATIONS

SLOW = pytest.mark.thorough
BATCH = 4


def filled(layer, per_channel=False, zero_point=0, unit=0.01):
    """Scales in simple ratios put many sums on ties, where the engines' roundings differ."""
    shape = layer.weight().shape
    values = torch.randint(-30, 31, shape, dtype=torch.int8)
    outputs = getattr(layer, "out_channels", shape[0])
    if per_channel:
        scales = (2 ** torch.randint(0, 2, (outputs,)) * unit).double()
        w = torch._make_per_channel_quantized_tensor(values, scales, torch.zeros(outputs).long(), 0)
    else:
        w = torch._make_per_tensor_quantized_tensor(values, unit, zero_point)
    layer.set_weight_bias(w, torch.randint(-4000, 4000, (outputs,)) * 0.00025)
    layer.scale, layer.zero_point = 0.05, 101
    return layer


def layers_of(**layers):
    """Each layer takes the input of its own rank."""

    def forward(self, *inputs):
        by_rank = {x.ndim: x for x in inputs}
        return {
            name: layer(by_rank[len(getattr(layer, "kernel_size", ())) + 2])
            for name, layer in self.named_children()
        }

    return module_of(forward, **layers)


def test_layers(engine):
    module = layers_of(
        linear=filled(nnq.Linear(8, 40), zero_point=3),
        linear_relu=filled(fused.LinearReLU(8, 40), per_channel=True),
        line=filled(fused.ConvReLU1d(8, 6, 3, 2, 2, dilation=2), per_channel=True),
        grouped=filled(nnq.Conv2d(8, 12, (3, 2), (1, 2), (1, 0), groups=2)),
        up=filled(nnq.ConvTranspose2d(8, 6, 3, 2, 1, output_padding=1, groups=2)),
    )
    check(module, *(codes(BATCH, 8, *space, highest=127) for space in ([], [9], [7, 6])))


@SLOW
@pytest.mark.parametrize("name", ["fbgemm", "qnnpack", "x86", "onednn"])
def test_more_convolutions(name):
    # With VNNI "x86" calls oneDNN, whose order of scales differs by CPU. Powers of two hide that.
    may_be_onednn = name in ("x86", "onednn")
    fill = functools.partial(filled, unit=2**-7 if may_be_onednn else 0.01)
    with under(name):
        layers = {
            "halving": fill(nnq.Conv2d(8, 16, 2, 2)),
            "reflected": fill(nnq.Conv2d(8, 4, 3, padding=(2, 1), padding_mode="reflect")),
            "reflected_line": fill(nnq.Conv1d(8, 4, 3, padding=1, padding_mode="reflect")),
        }
        if not may_be_onednn:  # its kernels for these differ by CPU
            layers["depthwise"] = filled(fused.ConvReLU2d(8, 8, 3, 1, 1, groups=8), True)
            layers["up_line"] = filled(nnq.ConvTranspose1d(8, 4, 4, 3, 1, dilation=2))
        if name != "qnnpack":
            layers["cube"] = fill(fused.ConvReLU3d(8, 4, (1, 2, 3), 1, (0, 1, 1)), True)
        if name == "fbgemm":
            layers["up_cube"] = filled(nnq.ConvTranspose3d(8, 4, 2, 2))
        spaces = ([9], [7, 6], [3, 4, 5])
        check(layers_of(**layers), *(codes(BATCH, 8, *space, highest=127) for space in spaces))


def test_weights_that_fbgemm_loses_are_refused(fbgemm):
    layer, w = nnq.ConvTranspose2d(8, 8, 2, 2), codes(8, 8, 2, 2, highest=127, dtype="int8")
    layer.set_weight_bias(w, None)
    with pytest.raises(ValueError, match=r"cannot read back .* \(8, 8, 2, 2\)"):
        check(layer, codes(BATCH, 8, 3, 3))


@SLOW
def test_layers_that_only_onednn_has():
    def forward(self, x, v):
        return self.plain(x), self.add(x, x.clone()), self.leaky(v), self.tanh(v)

    with under("onednn"):
        module = module_of(
            forward,
            plain=filled(nnq.Conv2d(8, 8, 1)),
            add=filled(fused.ConvAddReLU2d(8, 8, 3, padding=1)),
            leaky=filled(fused.LinearLeakyReLU(8, 16, 0.2)),
            tanh=filled(fused.LinearTanh(8, 16)),
        )
        inputs = codes(BATCH, 8, 4, 4, highest=127), codes(BATCH, 8, highest=127)
        with pytest.warns(UserWarning, match="'leaky' and layers like it can be one step off"):
            check(module, *inputs, compare=assert_close)


def test_dynamic_linear(engine):
    from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

    whole, each, half = (nn.Sequential(nn.Linear(32, 8)) for _ in range(3))
    module = module_of(
        lambda self, x: [self.whole(x), self.each(x.abs()), self.half_floats(x)],
        whole=quantize_dynamic(whole),
        each=quantize_dynamic(each, {nn.Linear: per_channel_dynamic_qconfig}),
        half_floats=quantize_dynamic(half, dtype=torch.float16) if engine == "fbgemm" else whole,
    )
    # A bias would hide what becomes of tiny inputs.
    module.whole[0].set_weight_bias(module.whole[0].weight(), None)
    # Without VNNI fbgemm needs reduce_range, which the modules ask for and qnnpack ignores.
    qmodel = check(module, torch.randn(BATCH, 5, 32), compare=assert_close)
    for gain in (0.0, 1e-4, 0.7, -3.0):
        x = (torch.randn(BATCH, 5, 32) + 1) * gain
        for found, expected in zip(qmodel(x.numpy())[:2], module(x), strict=False):
            np.testing.assert_array_equal(found, expected)

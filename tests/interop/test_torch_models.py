"""Whole models, from each of PyTorch's ways of quantizing."""

import jax
import numpy as np
import pytest

import jqnn
from jqnn.interop.torch_in import from_torch
from tests.interop.torch_cases import (
    DEPRECATIONS,
    assert_close,
    assert_same,
    check,
    codes,
    converted_eager,
    converted_fx,
    module_of,
    to_jax,
    under,
)

torch = pytest.importorskip("torch")
nn, F, ao, nnq = torch.nn, torch.nn.functional, torch.ao.quantization, torch.ao.nn.quantized
pytestmark = DEPRECATIONS

SLOW = pytest.mark.thorough


def unit(inputs, outputs, size, activation=None, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outputs)
    norm(torch.randn(4, outputs, 2, 2) * 0.3)
    return nn.Sequential(conv, norm, *([activation(inplace=True)] if activation else []))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = unit(width, width, 3, nn.ReLU), unit(width, width, 3)
        self.skip = nnq.FloatFunctional()

    def forward(self, x):
        return self.skip.add_relu(self.second(self.first(x)), x)


class Inverted(nn.Module):
    """MobileNetV2's block, with the gate and activations of V3."""

    def __init__(self, width):
        super().__init__()
        self.expand = unit(width, 32, 1, nn.ReLU6)
        self.filter = unit(32, 32, 3, nn.Hardswish, groups=32)
        self.gate = nn.Sequential(
            *(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 8, 1), nn.ReLU(), nn.Conv2d(8, 32, 1)),
            nn.Hardsigmoid(),
        )
        self.project = unit(32, width, 1)
        self.gated, self.skip = nnq.FloatFunctional(), nnq.FloatFunctional()

    def forward(self, x):
        y = self.filter(self.expand(x))
        return self.skip.add(x, self.project(self.gated.mul(self.gate(y), y)))


class Shuffled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = unit(width // 2, width // 2, 3, nn.ReLU, groups=2)
        self.join = nnq.FloatFunctional()

    def forward(self, x):
        kept, changed = x.chunk(2, dim=1)
        x = self.join.cat([kept, self.branch(changed)], dim=1)
        batch, channels, height, width = x.size()
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous()
        return x.view(batch, -1, height, width)


class Classifier(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.stem, self.pool = unit(3, 16, 3, nn.ReLU), nn.MaxPool2d(3, 2, 1)
        self.blocks = nn.Sequential(*(block(16) for block in blocks))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(16, 10))

    def forward(self, x):
        x = self.blocks(self.pool(self.stem(self.quant(x))))
        x = F.adaptive_avg_pool2d(x, 1)
        return self.dequant(self.head(x.view(x.size(0), -1)))


def pictures(count):
    return torch.randn(count, 3, 14, 14)


@pytest.mark.parametrize(
    ("flow", "engine", "blocks"),
    [
        ("eager", "qnnpack", [Residual]),
        pytest.param("eager", "fbgemm", [Inverted, Shuffled], marks=SLOW),
        pytest.param("fx", "x86", [Residual], marks=SLOW),
        pytest.param("fx", "qnnpack", [Shuffled], marks=SLOW),
    ],
)
def test_classifier(flow, engine, blocks):
    with under(engine):
        model, x = Classifier(*blocks), pictures(64)
        if flow == "fx":
            module = converted_fx(model, x)
        else:
            norms = [name for name, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)]
            module = converted_eager(model, x, [[name[:-1] + "0", name] for name in norms])
        qmodel = check(module, x)
    assert list(qmodel.layers)[:: len(qmodel.layers) - 1] == ["stem.0", "head.1"]


def test_bare_module_takes_and_returns_qtensors_after_loading(tmp_path):
    with under("fbgemm"):
        conv = nnq.Conv3d(2, 3, 2)
        conv.set_weight_bias(
            codes(3, 2, 2, 2, 2, zero_point=0, highest=60, dtype="int8"), torch.randn(3)
        )
        conv.scale, conv.zero_point = 0.4, 130
        qmodel = from_torch(conv, to_jax(codes(1, 2, 3, 3, 3, highest=127)))
        jqnn.save(qmodel, tmp_path / "conv.jqnn")
        other_scale = codes(3, 2, 3, 3, 3, scale=0.03, zero_point=70, highest=127)
        assert_same(jqnn.load(tmp_path / "conv.jqnn"), conv, other_scale)


@pytest.mark.parametrize(("packed", "current"), [("qnnpack", "fbgemm"), ("fbgemm", "qnnpack")])
def test_engine_is_that_of_the_weights(packed, current):
    with under(packed):
        linear = nnq.Linear(1, 1)
        # Only qnnpack rounds the bias, which makes a tie of the second sum.
        w = torch.quantize_per_tensor(torch.ones(1, 1), 1.0, 0, torch.qint8)
        linear.set_weight_bias(w, torch.tensor([0.3]))
        linear.scale = 2.0
        x = torch.quantize_per_tensor(torch.tensor([[0.0], [1.0]]), 1.0, 0, torch.quint8)
        assert linear(x).int_repr()[1] == (packed == "fbgemm")
    with under(current):
        found, forced = (from_torch(linear, x, numerics=n) for n in (None, f"torch-{current}"))
        assert torch.backends.quantized.engine == current
    assert found.metadata["numerics"] == f"torch-{packed}"
    assert found(to_jax(x)).values[1].item() == (packed == "fbgemm")
    assert forced(to_jax(x)).values[1].item() == (current == "fbgemm")


def test_clamp_that_qnnpack_scrambles():
    module, x = nn.ReLU6().eval(), codes(2, 4, 5, 3).permute(0, 3, 1, 2)
    with under("qnnpack"):
        if torch.equal(module(x).int_repr(), module(x.contiguous()).int_repr()):
            pytest.skip("this PyTorch has mended it")
        with pytest.warns(UserWarning, match="in the wrong order, first at 'ReLU6'"):
            qmodel = from_torch(module, x)
        assert_same(qmodel, module, x.contiguous())


@SLOW
def test_dynamic_transformer_at_any_length(tmp_path):
    def forward(self, ids, padding):
        assert ids.size(1) <= 32
        x = self.words(ids) * 4.0 + self.places[:, : ids.size(1)]
        x = self.encoder(x.transpose(0, 1), src_key_padding_mask=padding).transpose(0, 1)
        weights = self.attention(x, x, x)[1]
        return {"logits": self.head(x[:, 0]), "weights": weights}

    def inputs(batch, length):
        return torch.randint(50, (batch, length)), torch.arange(length).expand(batch, -1) > 3

    with under("fbgemm"):
        model = module_of(
            forward,
            words=nn.Embedding(50, 16),
            places=nn.Parameter(torch.randn(1, 32, 16)),
            encoder=nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"),
            attention=nn.MultiheadAttention(16, 4, batch_first=True),
            head=nn.Linear(16, 3),
        )
        module = ao.quantize_dynamic(model)
        qmodel = from_torch(module, *inputs(2, 6), shapes=("b, t", "b, t"), constraints=["t <= 32"])
        assert {"encoder.linear1", "encoder.linear2", "head"} <= qmodel.layers.keys()
        jqnn.save(qmodel, tmp_path / "model.jqnn")
        assert_close(jqnn.load(tmp_path / "model.jqnn"), module, *inputs(3, 21))


@SLOW
def test_open_picture_sizes_and_vmap():
    def forward(self, x):
        y = self.conv(self.quant(x))
        y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2.0)
        return self.dequant(y.reshape(y.size(0), 4, y.size(2) * y.size(3)))

    with under("qnnpack"):
        stubs = {"quant": ao.QuantStub(), "dequant": ao.DeQuantStub()}
        module = converted_eager(
            module_of(forward, conv=nn.Conv2d(3, 4, 3, 1, 1), **stubs), pictures(8)
        )
        qmodel = from_torch(module, pictures(1), shapes="b, 3, 2*h, 2*w")
        x = torch.randn(3, 3, 6, 22)
        assert_same(qmodel, module, x)
        np.testing.assert_array_equal(jax.vmap(qmodel)(x.numpy()[:, None])[:, 0], module(x))

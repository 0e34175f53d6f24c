"""Each operator beside PyTorch's own. Sizes are multiples of 64, which leaves no scalar tail."""

import pytest

from tests.interop.torch_cases import DEPRECATIONS, assert_close, check, module_of

torch = pytest.importorskip("torch")
nn, F, Q = torch.nn, torch.nn.functional, torch.ops.quantized
nnq = torch.ao.nn.quantized
pytestmark = DEPRECATIONS

SLOW = pytest.mark.thorough
BATCH = 4


def last(x):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.contiguous(memory_format=formats[x.ndim])


def quantized_inputs(function, dtype=torch.quint8, **members):
    """The model's inputs are floats, so that the scales after them are known."""

    def forward(self, *inputs):
        settings = [(12 / 255, 61), (0.07, 30)]
        return function(
            *(
                torch.quantize_per_tensor(x, *p, dtype)
                for x, p in zip(inputs, settings, strict=False)
            )
        )

    return module_of(forward, **members)


def reals(*shape):
    return torch.rand(BATCH, *shape) * 13 - 3.5


def activations(x):
    return {
        "relu": F.relu(x),
        "relu6": F.relu6(x),
        "relu6 by name": Q.relu6(x),
        "hardtanh": F.hardtanh(x, -0.4, 2.0),
        "clamp": x.clamp(1.0, 50.0),
        "leaky_relu": Q.leaky_relu(x, 0.25, False, 8 / 255, 33),
        "leaky_relu in kind": F.leaky_relu(x, 0.5),
        "elu": nnq.functional.elu(x, 24 / 255, 20, 1.5),
        "hardswish": Q.hardswish(x, 24 / 255, 11),
        "hardsigmoid": F.hardsigmoid(x),
        "sigmoid": torch.sigmoid(x),
        "sigmoid to a scale": Q.sigmoid(x, 1 / 256, 0),
        "tanh": torch.tanh(x),
        "gelu": F.gelu(x),
        "gelu_tanh": F.gelu(x, approximate="tanh"),
    }


def test_activations(engine):
    check(quantized_inputs(activations), reals(16, 64))


def arithmetic(a, b):
    gate = F.adaptive_avg_pool2d(last(b), 1)
    return {
        "add": Q.add(a, b, 0.14, 51),
        "add_relu": Q.add_relu(a, b, 24 / 255, 51),
        "mul": Q.mul(a, b, 0.28, 40),
        "gated": Q.mul(last(a), gate, 0.28, 40),
        "shifted": Q.add_scalar(a, 1.0),
        "shifted far up": Q.add_scalar(a, 7.0),
        "shifted far down": Q.add_relu(a, -10.0),
        "scaled": Q.mul_scalar(a, 0.3),
        "mirrored": Q.mul(a, -2.0),
        "zeroed": Q.mul_scalar(a, 0.0),
        "cat": Q.cat([a, b], 2, 0.14, 51),
        "cat of channels": Q.cat([last(a), last(b)], 1, 0.14, 51),
        "cat in kind": torch.cat([a, a], -1),
        "stack": torch.stack([a, a], -2),
    }


def test_arithmetic(engine):
    check(quantized_inputs(arithmetic), reals(64, 5, 5), reals(64, 5, 5))


@SLOW
def test_signed_codes(fbgemm):
    def forward(a, b):
        scalars = Q.add_scalar(a, 20.0), Q.mul_scalar(a, -2.0)
        return F.hardsigmoid(a), F.relu6(a), torch.tanh(a), Q.add(a, b, 0.14, 51), scalars

    check(quantized_inputs(forward, torch.qint8), reals(64, 5) - 6, reals(64, 5) - 6)


def pools(x):
    return {
        "max": F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        "max, dilated": F.max_pool2d(last(x), 2, 1, dilation=2),
        "avg": F.avg_pool2d(x, 2),
        "avg, channels last": F.avg_pool2d(last(x), 2),
        "avg, padded": F.avg_pool2d(last(x), 4, 2, 1, count_include_pad=False),
        "avg, hanging over": F.avg_pool2d(last(x), 4, 3, 1, ceil_mode=True),
        "adaptive": F.adaptive_avg_pool2d(x, (3, 4)),
        "adaptive, uneven": F.adaptive_avg_pool2d(last(x), (4, 3)),
        "mean of channels": last(x)[..., :3, :3].mean((2, 3)),
        "mean of rows": x.mean(-1, keepdim=True),
    }


@SLOW
def test_pools(engine):
    check(quantized_inputs(pools), reals(12, 6, 8))


@SLOW
@pytest.mark.filterwarnings("ignore:.*not implemented for QNNPACK")
def test_pools_of_other_ranks(engine):
    def forward(x):
        line, cube = x.flatten(2), x.unflatten(-1, (2, 4))
        return {
            "max 1": F.max_pool1d(line, 3, 2, 1),
            "avg 1": F.avg_pool1d(line, 2),
            "adaptive 1": F.adaptive_avg_pool1d(line, 5),
            "max 3": F.max_pool3d(cube, 2) if engine == "fbgemm" else None,
            "avg 3": F.avg_pool3d(cube, 2, 1),
            "adaptive 3": F.adaptive_avg_pool3d(cube, (3, 2, 2)),
            "adaptive 3, channels last": F.adaptive_avg_pool3d(last(cube), (3, 2, 2)),
            "global": F.adaptive_avg_pool2d(last(x), 1),
            "no batch": F.avg_pool2d(x[0], 2) if engine == "fbgemm" else None,
        }

    check(quantized_inputs(forward), reals(12, 6, 8))


def moves(x):
    left, right = x.chunk(2, 1)
    return {
        "view": x.view(x.size(0), -1),
        "reshape": x.permute(0, 2, 3, 1)
        .reshape(x.shape[0] * 6, 8, 12)
        .transpose(0, 1)
        .contiguous(),
        "squeeze": x[:, :1].squeeze(1).unsqueeze(-1).flatten(1, 2),
        "parts": [left, right, *x.split(4, 2), *x.split([1, 7], -1), x[:, :2].unbind(1)[1]],
        "index": (x[:, 1, ::2, None, -3:], x[..., [0, 3]], x.narrow(1, 2, 3), x.select(-1, -2)),
        "pad": (
            F.pad(x, (1, 2, 0, 1)),
            F.pad(x, (1, 0), value=1.0),
            F.pad(x, (2, 1, 1, 0), "reflect"),
        ),
        "shuffle": F.channel_shuffle(x, 3),
        "nearest": (
            F.interpolate(x, scale_factor=1.7),
            F.interpolate(x, (4, 11), mode="nearest-exact"),
        ),
        "top": (x.topk(3).values, x.topk(2, 1, largest=False).values, x.max()),
        "dropout": F.dropout(x, training=False),
    }


@SLOW
def test_moves(fbgemm):
    check(quantized_inputs(moves), reals(12, 6, 8))


def test_top_k_indices(fbgemm):
    distinct = torch.stack([torch.randperm(100) for _ in range(BATCH)]) * 0.05
    check(quantized_inputs(lambda x: x.topk(5)), distinct)


@SLOW
def test_operators_with_float_parameters(engine):
    gain, shift, mean = torch.randn(3, 64)
    variance = torch.rand(64) + 0.5
    embedding = nn.Embedding(300, 24)
    embedding.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
    embedding = nnq.Embedding.from_float(embedding)

    def forward(x):
        statistics = (gain, shift, mean, variance, 1e-5, 0.06, 121)
        return (
            Q.batch_norm2d(x, *statistics),
            Q.batch_norm1d_relu(x.flatten(2), *statistics),
            embedding(x.int_repr().flatten(1)[:, :99].long()),
        )

    check(quantized_inputs(forward), reals(64, 8, 8))


@SLOW
def test_operators_that_can_be_a_step_off(engine):
    gain, shift = torch.randn(2, 8)

    def forward(a, b):
        return {
            "softmax": Q.softmax(a, -1, 1 / 256, 0),
            "matmul": Q.matmul(a, b.transpose(-1, -2), 1.3, 20),
            "layer_norm": Q.layer_norm(a, [8], gain, shift, 1e-5, 0.03, 128),
            "group_norm": Q.group_norm(a, 2, gain, shift, 1e-5, 0.03, 128),
            "instance_norm": Q.instance_norm(a, gain, shift, 1e-5, 0.03, 128),
            "mean": a.mean((1, 2)),
            "bilinear": F.interpolate(a, (9, 11), mode="bilinear"),
            "aligned": F.interpolate(last(a), (9, 11), mode="bilinear", align_corners=True),
        }

    check(quantized_inputs(forward), reals(8, 6, 8), reals(8, 6, 8), compare=assert_close)


@SLOW
def test_float_operators(fbgemm):
    def forward(self, x):
        x = torch.quantize_per_tensor(x, 0.02, 128, torch.quint8).dequantize()
        rows, mask = x.flatten(2), torch.ones(6, 6).tril() > 0
        heads = x[..., :4]
        written = x.clone()
        written[:, 1] = 2
        written[written < 0] = 0.5
        return {
            "layers": [layer(x) for layer in self.layers],
            "activations": [
                f(x)
                for f in (F.gelu, F.silu, F.mish, F.elu, F.hardswish, F.hardsigmoid, F.softplus)
            ],
            "arithmetic": [(1 - x) / 3 + x**2, torch.add(x, x, alpha=2), (x * 9).long() // 2, -x],
            "tests": [torch.where(x > 0, x, 0.1), x.masked_fill(x <= 0, 7), (x == 0).any(1)],
            "reductions": [x.sum(1), x.mean(), x.var(-1), x.std((1, 2), False), x.amax((2, 3))],
            "more reductions": [F.normalize(rows), rows.cumsum(-1), rows.argmax(1), *rows.max(2)],
            "softmax": [x.softmax(1), F.log_softmax(x, -1)],
            "products": [rows @ rows.mT, torch.einsum("bcn,bdn->bcd", rows, rows)],
            "attention": [
                F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
                F.scaled_dot_product_attention(heads, heads, heads, mask, scale=0.3),
            ],
            "joined": [torch.cat([x, x.new_ones(x.size(0), 1, 6, 8)], 1), torch.stack([x, x], 2)],
            "moved": [F.pixel_shuffle(x, 2), x.roll(1, 2).flip(1), x.repeat(1, 2, 1, 1), written],
            "padded": [F.pad(x, (1, 2, 0, 1), mode) for mode in ("replicate", "circular")],
            "picked": [rows.gather(1, rows.argmin(1, keepdim=True)), rows.sort(-1, True).values],
            "resized": F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            "counted": x + torch.arange(x.size(0)).view(-1, 1, 1, 1) / x.size(0),
        }

    norm = nn.BatchNorm2d(4)
    norm(torch.randn(2, 4, 3, 3) * 3 + 1)
    layers = nn.ModuleList(
        [
            *(nn.Conv2d(4, 6, 3, padding="same", groups=2), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)),
            *(nn.Linear(8, 3), norm, nn.LayerNorm([6, 8]), nn.GroupNorm(2, 4), nn.RMSNorm(8)),
            *(nn.AvgPool2d(3, 2, 1, True, False), nn.AdaptiveAvgPool2d((4, 3))),
            *(nn.MaxPool2d(2), nn.AdaptiveMaxPool2d((4, 3)), nn.PReLU(4), nn.Hardtanh()),
        ]
    )
    check(module_of(forward, layers=layers), torch.randn(BATCH, 4, 6, 8), compare=assert_close)

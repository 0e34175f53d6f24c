"""Float steps, uneven factors, faulty inputs and hidden uses of sizes in PyTorch modules."""

import itertools

import numpy as np
import pytest

import jqnn
from jqnn.interop.torch_in import from_torch
from tests.interop.onnx_files import in_runtime
from tests.interop.torch_cases import DEPRECATIONS, assert_close, assert_same, codes, module_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = [
    DEPRECATIONS,
    pytest.mark.usefixtures("fbgemm"),
    pytest.mark.filterwarnings("ignore:the module has no quantized operator"),
]


def test_float_steps_round_as_in_pytorch(tmp_path):
    def forward(self, x):
        steps = [x / 255, x * (1 / 127.5) - 1, (x / 255 - self.norm.bias[:, None]) / 0.229]
        steps += [self.norm(x), torch.add(x, steps[0], alpha=0.3), F.hardswish(steps[1])]
        return steps, [torch.quantize_per_tensor(y, 2 / 255, 0, torch.qint8) for y in steps]

    norm = nn.BatchNorm1d(3)
    for vector in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        vector.uniform_(0.2, 0.9)
    module, x = module_of(forward, norm=norm), torch.arange(256.0).view(2, 1, 128).repeat(1, 3, 1)
    jqnn.save(from_torch(module, x), tmp_path / "steps.jqnn")
    assert_same(jqnn.load(tmp_path / "steps.jqnn"), module, x)
    jqnn.interop.to_onnx(from_torch(norm, x), tmp_path / "norm.onnx")
    np.testing.assert_array_equal(in_runtime(tmp_path / "norm.onnx", x.numpy())[0], norm(x).data)


def test_a_float_module_quantizes_with_its_batch_norm_folded():
    module, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval(), torch.randn(16, 4)
    module[1].running_var.fill_(1 / 9)
    (layer,) = jqnn.quantize_model(from_torch(module, x), [x.numpy()], "w8a8").layers.values()
    np.testing.assert_allclose(
        jqnn.dequantize(layer.weight), 3 * module[0].weight.data.T, atol=0.01
    )


def test_half_floats_are_computed_in_float32():
    def forward(self, x):
        return self.norm(x), F.layer_norm(x, [4]), x.std(2), x * 0.1, F.avg_pool1d(x * 99, 4)

    module, x = module_of(forward, norm=nn.BatchNorm1d(2)), (torch.randn(3, 2, 4) * 99 + 300).half()
    module.norm.running_var.fill_(9e4)
    for found, expected in zip(from_torch(module, x)(x.numpy()), module(x), strict=True):
        assert expected.isfinite().all()
        np.testing.assert_allclose(found, expected.data.numpy(), 2**-10, strict=True)


@pytest.mark.parametrize(
    ("shape", "is_channels_last"),
    [
        ((2, 4, 8), False),
        ((2, 4, 8, 8), False),
        ((2, 4, 130, 8), False),
        ((2, 4, 130, 8), True),
        ((2, 4, 2, 2, 8), False),
        ((2, 4, 2, 2, 8), True),
    ],
)
def test_upsampling_by_a_factor_that_the_size_does_not_show(shape, is_channels_last):
    linear = ("linear", "bilinear", "trilinear")[len(shape) - 3]

    def forward(_, x, q):
        floats = itertools.product([x], ("nearest", "nearest-exact", linear))
        modes = {3: (), 4: ("nearest", "nearest-exact", linear), 5: ("nearest",)}[len(shape)]
        return [
            F.interpolate(tensor, scale_factor=factor, mode=mode)
            for tensor, mode in (*floats, *itertools.product([q], modes))
            for factor in (1.1, 2.1)
        ]

    inputs = torch.rand(shape), codes(*shape)
    if is_channels_last:
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        inputs = [t.contiguous(memory_format=layout) for t in inputs]
    module = module_of(forward)
    assert_close(from_torch(module, *inputs), module, *inputs)


def test_an_open_size_times_an_uneven_factor_is_refused():
    with pytest.raises(ValueError, match=r"1\.01 times the open size t rounds unevenly"):
        from_torch(nn.Upsample(scale_factor=1.01), torch.rand(1, 2, 8), shapes="n, 2, t")


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: F.embedding(ids, table),
        lambda table, ids: table[ids],
        lambda table, ids: table[None, ..., ids].sum((0, 1)),
        lambda table, ids: table.index_select(0, ids),
        lambda table, ids: table[0].gather(0, ids),
        lambda table, ids: table[(ids * 20_000 * 20_000) % 5],
    ],
)
def test_an_index_past_a_table_spoils_its_example_alone(look_up):
    def forward(self, ids):
        rows = look_up(self.table, ids)
        return torch.quantize_per_tensor(rows, 0.05, 128, torch.quint8).dequantize()

    module, ids = module_of(forward, table=torch.randn(5, 5)), torch.tensor([4, 1, 0, 2])
    expected = module(ids).numpy()
    expected[1::2] = np.nan
    np.testing.assert_array_equal(from_torch(module, ids)(np.array([4, 6, 0, -6])), expected)


HIDDEN = {
    "a float first": lambda x: x if 0.5 * x.size(0) < 50 else -x,
    "a range": lambda x: torch.cat([x * (start + 1) for start in range(0, x.size(0), 64)], 1),
    "a number": lambda x: x * min(1.0, 200.0 / x.shape[0]),
    "a count": lambda x: (x + 1, x - 1)[x.shape.numel() > 400],
    "len": lambda x: -x if len(x) > 50 else x,
    "one length": lambda x: -x if len(x) in (51, 77) else x,
}


@pytest.mark.parametrize("use", HIDDEN)
def test_a_use_of_a_size_that_python_hides_is_found(use):
    module, x = module_of(lambda _, x: HIDDEN[use](x)), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="only the shapes of the example"):
        assert_same(from_torch(module, x), module, x)
    with pytest.raises(ValueError, match="other steps at other sizes, such as b="):
        from_torch(module, x, shapes="b, 4")
    bounded = from_torch(module, x, shapes="b, 4", constraints=["b <= 50"])
    assert_same(bounded, module, torch.randn(50, 4))


def test_sizes_that_only_make_shapes_stay_open():
    def forward(_, x):
        n, t, _ = x.shape
        rows = x.view(len(x) * t, -1).unflatten(0, (n, t))[:, : t - 1]
        return rows, x.view(int(np.prod(x.shape))), torch.arange(t)

    module = module_of(forward)
    qmodel = from_torch(module, torch.randn(2, 5, 4), shapes="b, t, 4", constraints=["t >= 2"])
    assert_same(qmodel, module, torch.randn(3, 70, 4))

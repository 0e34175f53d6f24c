"""What recording a module can and cannot see, and what it says about the rest."""

import jax
import numpy as np
import pytest

from jqnn import QParams, QTensor, dequantize
from jqnn.interop.torch_in import from_torch, tensor_from_torch, tensor_to_torch
from jqnn.testing import assert_equal
from tests.interop.torch_cases import (
    DEPRECATIONS,
    assert_same,
    check,
    codes,
    converted_fx,
    module_of,
    under,
)

torch = pytest.importorskip("torch")
nn, F, ao, nnq = torch.nn, torch.nn.functional, torch.ao.quantization, torch.ao.nn.quantized
pytestmark = DEPRECATIONS


@pytest.fixture(autouse=True)
def fbgemm():
    with under("fbgemm"):
        yield


def after_quantizing(function, **members):
    def forward(self, x):
        return function(self, torch.quantize_per_tensor(x, 0.25, 99, torch.quint8).dequantize())

    return module_of(forward, **members)


def test_in_place_operators_and_branches_on_fixed_sizes():
    def function(self, x):
        before = x.data.clone()
        first, second = x.chunk(2, 1)
        first *= 2
        if x.size(1) > 4 and x.dim() == 2 and x.size(0) > 0:
            second.relu_()
        made = torch.tensor([1.0, 2.0, 3.0])
        made += self.step
        return before, first + made, second.reshape(x.size(0) * 3)

    check(after_quantizing(function, step=torch.ones(3)), torch.randn(5, 6))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.size(0) < 100 else -x, "tests whether batch < 100"),
        (lambda x: -x if x.shape == (77, 4) else x, "tests whether batch == 77"),
        (lambda x: x + x.size(0) // 64, r"floordiv\(batch, 64\)"),
        (lambda x: -x if len(x) > 50 else x, "applies len to the size batch"),
        (lambda x: x * int(x.size(0) / 64), "applies truediv"),
        (lambda x: x[:64, :], r"min\(batch, 64\)"),
        (lambda x: torch.stack([x[i] for i in range(x.size(0))]), "other steps at other sizes"),
        (lambda x: x[:, :1].squeeze(), "drops the axis of size batch"),
        (lambda x: x.view(2, 2, 2), r"fails in PyTorch on inputs of shape \(1, 4\)"),
        (lambda x: x * torch.tensor(x.size(0)), "numbers that depend on the sizes"),
    ],
)
def test_code_that_depends_on_the_batch_size_fixes_it(function, cause):
    module, x = after_quantizing(lambda _, x: function(x)), torch.randn(2, 4)
    with pytest.warns(UserWarning, match=f"only the shapes of the example, since .*{cause}"):
        qmodel = from_torch(module, x)
    assert_same(qmodel, module, x)
    with pytest.raises(ValueError, match=r"takes \(2, 4\)"):
        qmodel(np.ones((3, 4), np.float32))


def test_shapes_and_constraints_settle_what_the_code_leaves_open():
    module = after_quantizing(lambda _, x: x.view(len(x), 2, 2) if x.size(0) < 100 else -x)
    check(module, torch.randn(9, 4), shapes="b, 4", constraints=["b <= 99"])
    with pytest.raises(ValueError, match=r"shapes='b, 4'.*tests whether b < 100"):
        from_torch(module, torch.randn(2, 4), shapes="b, 4")


def test_one_error_lists_all_that_is_unsupported():
    def function(self, x):
        x = self.pool(self.lstm(x)[0][None])[0] + torch.rand(4)
        x[:, 0].mul_(2)
        return x.lgamma() if x.sum() > 0 else x.lgamma().neg(), x.tolist(), x[x > 0]

    lstm = ao.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4)))[0]
    module = after_quantizing(function, lstm=lstm, pool=nn.AvgPool2d(1, divisor_override=2))
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match="the module uses 8 operators") as error:
        from_torch(module, torch.ones(2, 4, 4))
    assert torch.equal(state, torch.get_rng_state())
    for part in (
        "aten::quantized_lstm, at 'lstm'",
        "aten::avg_pool2d with divisor_override=2, at 'pool'",
        "aten::rand, at 'Model'",
        "changed through another view",
        "aten::lgamma",
        "Tensor.__bool__",
        "Tensor.tolist",
        "Tensor.__getitem__ by a mask",
    ):
        assert part in str(error.value)


def test_fx_nodes_are_named():
    module = converted_fx(module_of(lambda self, x: x.lgamma().lgamma()), torch.ones(2, 4))
    with pytest.raises(ValueError, match="aten::lgamma, at 'lgamma', 'lgamma_1'"):
        from_torch(module, torch.ones(2, 4))


def test_state_is_refused_and_left_alone():
    def function(self, x):
        self.total += x.sum()
        self.last, self.seen = x[0] + self.last, True
        return x

    module = after_quantizing(function, last=torch.zeros(4))
    module.register_buffer("total", torch.zeros(()))
    with pytest.raises(ValueError, match="a change of the module's state, at 'Model', 'last'"):
        from_torch(module, torch.ones(2, 4))
    assert (module.total, module.last.sum(), hasattr(module, "seen")) == (0, 0, False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nn.Parameter(x), "a view that was made without PyTorch's operators"),
        (lambda x: torch.tensor([x[0, 0]]), "torch.tensor of a list of tensors"),
        (lambda x: torch.from_dlpack(torch.to_dlpack(x)), "outside PyTorch's operators"),
    ],
)
def test_values_that_pass_unseen_are_not_taken_for_constants(function, message):
    with pytest.raises(ValueError, match=message):
        from_torch(after_quantizing(lambda _, x: function(x) + 1), torch.ones(2, 4))


def test_dicts_reach_the_module_in_their_own_order(both_widths):
    def forward(self, named):
        first, second = (x.dequantize() for x in named.values())
        return {"z": first - second, "a": (None, second.argmax(1))}

    check(module_of(forward), {"b": codes(3, 4), "a": codes(3, 4, scale=0.25)})


def test_example_is_left_alone():
    x = torch.ones(2, 4)
    with pytest.warns(UserWarning, match="no quantized operator"):
        from_torch(module_of(lambda self, x: x.mul_(2)), x)
    assert (x == 1).all()


def mixed_engines():
    with under("qnnpack"):
        first = nnq.Linear(4, 4)
    return nn.Sequential(first, nnq.Linear(4, 4)).eval()


def cube_for_qnnpack():
    with under("qnnpack"):
        return nn.Sequential(nn.Unflatten(1, (4, 1, 1, 1)), nnq.Conv3d(4, 4, 1)).eval()


def prepared():
    model = nn.Sequential(nn.Linear(4, 4)).eval()
    model.qconfig = ao.default_qconfig
    return ao.prepare(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.relu, "module must be a torch.nn.Module"),
        (lambda: nn.Sequential().eval().append(nn.Dropout()), "'0' is in training mode"),
        (prepared, "'0.activation_post_process' is an observer.* never converted"),
        (lambda: torch.jit.script(nn.ReLU()), "is TorchScript"),
        (mixed_engines, "several engines .*'0' for qnnpack"),
        (cube_for_qnnpack, "node '1'.*pass numerics='torch-qnnpack'"),
        (lambda: nnq.Linear(5, 4), r"fails in PyTorch on inputs of shape \(2, 4\)"),
        (
            lambda: module_of(lambda _, x: nnq.QFunctional().add_scalar(x, 1)),
            "scale of a quantized input",
        ),
        (lambda: module_of(lambda _, x: x.dequantize().double()), "needs JAX_ENABLE_X64"),
        (lambda: module_of(lambda _, x: (x, "text")), "returns only tensors"),
    ],
)
def test_bad_modules(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_torch(make(), codes(2, 4))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (0, {}, "needs example_inputs"),
        (1, {"numerics": "onnx"}, "numerics='onnx' is not one of"),
        (1, {"constraints": ["b < 3"]}, "needs shapes="),
        (1, {"shapes": ("b, 4", "b, 4")}, "one entry for each of the 1 inputs"),
        (1, {"shapes": "b, b"}, "the examples have other shapes"),
    ],
)
def test_bad_arguments(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_torch(nnq.Linear(4, 4), *[codes(2, 4)] * inputs, **options)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize("axis", [None, 1])
def test_tensors_convert_both_ways(dtype, axis):
    qparams = (
        QParams(0.3, 2, dtype) if axis is None else QParams([0.3, 2, 5], [1, 0, 9], dtype, axis=1)
    )
    q = QTensor(np.arange(12).reshape(2, 3, 2), qparams)
    t = tensor_to_torch(q)
    np.testing.assert_array_equal(t.dequantize(), dequantize(q))
    assert_equal(tensor_from_torch(t), q)


def test_tensors_that_the_other_side_cannot_hold():
    values, floats = np.ones((2, 4), np.int8), torch.ones(2, 4)
    fractions = torch.quantize_per_channel(floats, floats[:, 0], floats[:, 0] / 2, 0, torch.quint8)
    blocks = QParams(np.ones((2, 2)), axis=1, block_size=2)
    for convert, tensor, message in [
        (tensor_to_torch, QTensor(values, QParams(1.0, 0, "int16")), "int16 codes"),
        (tensor_to_torch, QTensor(values, blocks), "per block"),
        (tensor_to_torch, values, "must be a QTensor"),
        (jax.jit(tensor_to_torch), QTensor(values, QParams(1.0)), "is traced"),
        (tensor_from_torch, floats, "got a tensor of float32"),
        (tensor_from_torch, fractions, "zero points are fractions"),
        (tensor_from_torch, torch.quantize_per_tensor(floats, 1.0, 0, torch.quint4x2), "quint4x2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            convert(tensor)

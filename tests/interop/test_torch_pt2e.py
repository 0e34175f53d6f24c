"""PT2E models: `torch.export`, then torchao's `prepare_pt2e` and `convert_pt2e`."""

import numpy as np
import onnxruntime
import pytest

import jqnn
from jqnn.interop import from_torch, to_onnx
from tests.interop.torch_cases import (
    DEPRECATIONS,
    assert_close,
    assert_same,
    module_of,
    pairs,
    under,
)

torch = pytest.importorskip("torch")
pt2e = pytest.importorskip("torchao.quantization.pt2e")
flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
annotations = pytest.importorskip("torchao.quantization.pt2e.quantizer")
x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
xnnpack = pytest.importorskip("torchao.testing.pt2e._xnnpack_quantizer")
nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim
decomposed = torch.ops.quantized_decomposed
pytestmark = [DEPRECATIONS, pytest.mark.filterwarnings("ignore:.*LeafSpec.*deprecated")]

BATCH = {0: Dim("batch")}
out_dtype = torch.ops.higher_order.out_dtype
INT8 = (-128, 127, torch.int8)


@pytest.fixture(autouse=True)
def _seeded():
    with under(torch.backends.quantized.engine):
        yield


def quantizer(name, **options):
    if name == "x86":
        config = x86.get_default_x86_inductor_quantization_config(**options)
        return x86.X86InductorQuantizer().set_global(config)
    config = xnnpack.get_symmetric_quantization_config(name == "per-channel", **options)
    return xnnpack.XNNPACKQuantizer().set_global(config)


class Layers(annotations.Quantizer):
    """Gives every layer these specs."""

    def __init__(self, activations, weights):
        super().__init__()
        self.activations, self.weights = activations, weights

    def annotate(self, model):
        for node in model.graph.nodes:
            if node.op == "call_function" and node.name.startswith(("linear", "conv")):
                inputs = {node.args[0]: self.activations, node.args[1]: self.weights}
                node.meta["quantization_annotation"] = annotations.QuantizationAnnotation(
                    {key: spec for key, spec in inputs.items() if spec}, self.activations
                )
        return model

    def validate(self, model):
        pass


def per_channel(low, high, axis):
    observer, scheme = pt2e.PerChannelMinMaxObserver, torch.per_channel_symmetric
    return annotations.QuantizationSpec(torch.int8, observer, low, high, scheme, axis)


def prepared(module, chosen, x, shape=BATCH, trains=False):
    program = torch.export.export(module.train(trains), (x,), dynamic_shapes=[shape])
    observed = (flow.prepare_qat_pt2e if trains else flow.prepare_pt2e)(program.module(), chosen)
    observed(x)
    return observed


def converted(*arguments, **options):
    return flow.convert_pt2e(prepared(*arguments, **options))


def block(inputs, outputs, size, activation, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, 1, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation)


def resnet():
    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2)
        y = self.body(x)
        y += x
        y = F.adaptive_avg_pool2d(y.relu(), 1)
        return self.fc(y.view(y.size(0), -1))

    stem, body = block(3, 8, 3, nn.ReLU(inplace=True)), block(8, 8, 3, nn.Identity())
    return module_of(forward, stem=stem, body=body, fc=nn.Linear(8, 5))


def mobilenet():
    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(x)
        return self.fc((x + y * self.gate(y)).mean((2, 3)))

    return module_of(
        forward,
        stem=block(3, 8, 3, nn.Hardswish(inplace=True)),
        depthwise=block(8, 8, 3, nn.ReLU6(), groups=8),
        gate=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid()),
        fc=nn.Linear(8, 5),
    )


def mlp():
    return nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 5, bias=False))


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)


def assert_matches(qmodel, module, x):
    """A code that falls on the other side of a tie changes its example a little, and no other."""
    ((_, found, expected),) = pairs(qmodel, module, x)
    errors = abs(found - expected).reshape(len(x), -1).max(1) / abs(expected).max()
    assert np.mean(errors < 1e-5) > 0.7
    assert errors.max() < 0.03


def assert_travels(qmodel, x, folder):
    y = qmodel(x.numpy())
    jqnn.save(qmodel, folder / "model.jqnn")
    np.testing.assert_array_equal(jqnn.load(folder / "model.jqnn")(x.numpy()), y)
    to_onnx(qmodel, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(found, y, 1e-5, 1e-5)


def layers_of(qmodel):
    return {layer.name: layer.input_dtype for layer in qmodel.summary().layers}


RESNET, MLP = ("stem.0", "body.0", "fc"), ("0", "2")
MOBILENET = ("stem.0", "depthwise.0", "gate.1", "fc")


# Pools here have odd sizes, so that no mean is a tie.
@pytest.mark.parametrize(
    ("make", "shape", "names", "kind", "options"),
    [
        (resnet, (3, 6, 6), RESNET, "x86", {}),
        (mlp, (32,), MLP, "per-tensor", {"is_qat": True}),
        pytest.param(  # torchao takes long to find its BatchNorms
            *(resnet, (3, 6, 6), RESNET, "per-tensor", {"is_qat": True}),
            marks=pytest.mark.exhaustive,
        ),
        (mobilenet, (3, 5, 5), MOBILENET, "x86", {}),
        (mobilenet, (3, 5, 5), MOBILENET, "per-channel", {}),
        (mlp, (32,), MLP, "x86", {"is_dynamic": True}),
        (mlp, (3, 32), MLP, "per-channel", {"is_dynamic": True}),
    ],
)
def test_models(make, shape, names, kind, options, tmp_path):
    x, more = torch.randn(4, *shape), torch.randn(17, *shape)
    module = converted(make(), quantizer(kind, **options), x, trains="is_qat" in options)
    qmodel = from_torch(module, x[:1])
    assert layers_of(qmodel) == dict.fromkeys(names, "uint8" if kind == "x86" else "int8")
    assert qmodel.summary().integer_share == 1
    assert qmodel.metadata["numerics"] == "torch-pt2e"
    if kind != "x86" and "is_dynamic" not in options:
        assert not qmodel.summary().float_ops
    assert_matches(qmodel, module, more)
    assert_travels(qmodel, more, tmp_path)


def test_a_transformer_has_the_lengths_of_its_export():
    x = torch.randn(4, 6, 16)
    module = converted(encoder(), quantizer("per-channel"), x, {**BATCH, 1: Dim("length", max=20)})
    qmodel = from_torch(module, x)
    names = ("self_attn", "self_attn:1", "linear1", "linear2")
    assert layers_of(qmodel) == dict.fromkeys(names, "int8")
    assert_matches(qmodel, module, torch.randn(17, 3, 16))
    with pytest.raises(ValueError, match="size1 <= 20"):
        qmodel(np.zeros((1, 21, 16), np.float32))


@pytest.mark.parametrize(
    ("make", "shape", "names"), [(resnet, (3, 6, 6), RESNET), (mlp, (32,), MLP)]
)
def test_a_saved_program_in_core_aten(make, shape, names, tmp_path):
    x = torch.randn(4, *shape)
    module = converted(make(), quantizer("per-channel"), x)
    program = torch.export.export(module, (x,), dynamic_shapes=[BATCH]).run_decompositions()
    torch.export.save(program, tmp_path / "model.pt2")
    qmodel = from_torch(torch.export.load(tmp_path / "model.pt2"))
    assert layers_of(qmodel) == dict.fromkeys(names, "int8")
    assert_matches(qmodel, module, torch.randn(17, *shape))


@pytest.mark.filterwarnings("ignore:the module has no quantized operator")
def test_the_operators_that_only_an_export_has():
    def forward(self, x):
        y = F.adaptive_avg_pool2d(self.norms(x.to(torch.float32)), (3, 2))
        return torch.where(y > 0, y, 0.5)[:, torch.tensor([3, 0, -1])] * torch.tensor([2.0])

    norms = nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(6))
    for tensor in (*norms.parameters(), norms[0].running_mean, norms[0].running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    module, x = module_of(forward, norms=norms), torch.randn(3, 4, 6, 6)
    program = torch.export.export(module, (x[:2].clone(),), dynamic_shapes=[BATCH])
    for each in (program, program.run_decompositions()):
        assert_close(from_torch(each), module, x)


def test_arguments_by_name_and_in_containers():
    def forward(self, parts, unused=None, gain=None):
        return {"y": rounded(parts["b"] + parts["a"].sum(1, keepdim=True) * gain)}

    def rounded(x):
        return decomposed.quantize_per_tensor(x, 0.125, 3, *INT8)

    def parts(n):
        return {"b": torch.randn(n, 4), "a": torch.randn(n, 2)}

    module, gain = module_of(forward), torch.randn(4)
    shapes = {"parts": {"b": BATCH, "a": BATCH}, "unused": None, "gain": None}
    program = torch.export.export(module, (parts(2), None), {"gain": gain}, dynamic_shapes=shapes)
    assert_same(from_torch(program), module, parts(5), None, gain)

    module, x = module_of(lambda _, x, gain: rounded(x * gain)), torch.randn(2, 4)
    qmodel = from_torch(torch.export.export(module, (x,), {"gain": gain}))
    np.testing.assert_array_equal(qmodel(x.numpy(), gain=gain.numpy()), module(x, gain))


def test_an_export_of_one_example_takes_each_of_a_batch_alone():
    x = torch.randn(5, 32) * torch.arange(1, 6)[:, None]
    module = converted(mlp(), quantizer("x86", is_dynamic=True), x[:1], None)
    qmodel = from_torch(module, x[:1])
    assert qmodel.summary().integer_share == 1
    expected = torch.cat([module(row) for row in x.split(1)]).detach()
    np.testing.assert_allclose(qmodel(x.numpy()), expected, 1e-5, 1e-5)


def test_the_sizes_that_an_export_finds_by_itself():
    x = torch.randn(4, 3, 6, 6)
    module = converted(resnet(), quantizer("x86"), x, dict.fromkeys((0, 2, 3), Dim.AUTO))
    qmodel = from_torch(module, x)
    assert_matches(qmodel, module, torch.randn(9, 3, 11, 4))
    with pytest.raises(ValueError, match="size1 >= 4"):
        qmodel(np.zeros((1, 3, 3, 6), np.float32))


def test_inputs_share_sizes_that_the_export_left_apart():
    def forward(_, x, mask):
        kept = mask[torch.arange(x.shape[0])]
        return decomposed.quantize_per_tensor(x * kept, 0.125, 0, *INT8)

    module, shapes = module_of(forward), [{0: Dim.AUTO}] * 2
    program = torch.export.export(
        module, (torch.randn(3, 4), torch.randn(3, 4)), None, dynamic_shapes=shapes
    )
    assert_same(from_torch(program), module, torch.randn(9, 4), torch.randn(9, 4))


def test_a_guard_that_is_no_bound_fixes_the_sizes():
    def forward(_, x):
        return decomposed.quantize_per_tensor(-x if x.shape[0] == 7 else x, 0.125, 0, *INT8)

    x = torch.randn(2, 4)
    program = torch.export.export(module_of(forward), (x,), dynamic_shapes=[{0: Dim.AUTO}])
    with pytest.warns(UserWarning, match="only the shapes of the example.*batch != 7"):
        from_torch(program)


def near_ties(scale, *shape):
    """On and beside the values that lie halfway between two codes."""
    ties = (torch.randint(-140, 140, shape) + 0.5) * scale
    return torch.nextafter(ties, ties + torch.randint(-1, 2, shape))


@pytest.mark.parametrize(
    ("zero_point", "low", "high", "dtype"),
    [
        (-7, -128, 127, torch.int8),
        (0, -127, 127, torch.int8),
        (61, 0, 127, torch.uint8),
        (9, 0, 200, torch.uint8),
        (-300, -32768, 32767, torch.int16),
    ],
)
def test_conversions_are_exact(zero_point, low, high, dtype):
    scale, codes = torch.tensor(0.0173), (low, high, dtype)
    scales, zero_points = scale * 2.0 ** torch.arange(8), torch.full((8,), zero_point)
    forms = {
        ("per_tensor", "default"): (scale.item(), zero_point, *codes),
        ("per_tensor", "tensor"): (scale, zero_points[0], *codes),
        ("per_tensor", "tensor2"): (scale, zero_points[0], *torch.tensor([low, high]), dtype),
        ("per_channel", "default"): (scales, zero_points, 1, *codes),
    }

    def forward(_, x):
        results = []
        for (form, overload), given in forms.items():
            q = getattr(getattr(decomposed, f"quantize_{form}"), overload)(x, *given)
            y = getattr(getattr(decomposed, f"dequantize_{form}"), overload)(q, *given)
            results += [q, y]
        return results

    x = near_ties(scale, 50, 8, 20)
    x[0, 0, :3] = torch.tensor([np.nan, np.inf, -np.inf])
    assert_same(from_torch(module_of(forward), x[1:3]), module_of(forward), x)


@pytest.mark.parametrize("codes", [INT8, (0, 127, torch.uint8)])
def test_dynamic_ranges_are_exact(codes):
    def forward(_, x):
        results = []
        for choose in (decomposed.choose_qparams, decomposed.choose_qparams_symmetric):
            parameters = choose(x, *codes[:2], 2.0**-12, codes[2])
            q = decomposed.quantize_per_tensor.tensor(x, *parameters, *codes)
            results += [q, decomposed.dequantize_per_tensor.tensor(q, *parameters, *codes)]
        return results

    module, x = module_of(forward), torch.randn(30, 40)
    qmodel = from_torch(module, x[:2])
    for each in (
        x,
        x.abs(),
        -x.abs(),
        x * 1e-4,
        x * 0,
        x.clamp(-1, 1),
        *(x * torch.rand(20, 1, 1)),
    ):
        assert_same(qmodel, module, each)


def between_codes(function):
    def forward(_, *codes):
        reals = (
            decomposed.dequantize_per_tensor(q, scale, 5, *INT8)
            for q, scale in zip(
                codes, (np.float32(0.03).item(), np.float32(0.045).item()), strict=False
            )
        )
        return decomposed.quantize_per_tensor(function(*reals), np.float32(0.06).item(), -9, *INT8)

    return module_of(forward)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b,
        lambda a, b: (a - b).relu(),
        lambda a, b: torch.cat([a, b], 1),
        lambda a, _: F.hardswish(a),
        lambda a, _: F.avg_pool2d(a, 2),
        lambda a, _: F.adaptive_avg_pool2d(a, 4),
    ],
)
def test_ops_between_codes_are_exact_at_ties(function):
    module, (a, b) = between_codes(function), torch.randint(-128, 128, (2, 9, 16, 8, 8)).char()
    qmodel = from_torch(module, a[:2], b[:2])
    assert not qmodel.summary().float_ops
    assert_same(qmodel, module, a, b)


def test_a_layer_differs_from_its_float_kernel_only_in_rare_ties():
    """A bias that was rounded to the sums' unit, as runtimes have it, would move far more."""
    w, scales = torch.randint(-127, 128, (32, 8, 3, 3)).char(), (torch.rand(32) + 1) / 1000
    bias = torch.randn(32)

    def layer(x):
        return F.conv2d(x, decomposed.dequantize_per_channel(w, scales, None, 0, *INT8), bias)

    module, x = between_codes(layer), torch.randint(-128, 128, (50, 8, 18, 18)).char()
    qmodel = from_torch(module, x[:2])
    assert qmodel.summary().integer_share == 1
    ((_, found, expected),) = pairs(qmodel, module, x)
    assert abs(found.astype(int) - expected).max() <= 1
    assert np.mean(found != expected) < 2e-5


@pytest.mark.parametrize("choose", ["per_token", "per_token_asymmetric"])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_ranges_per_token_and_weights_in_groups(choose, is_grouped, tmp_path):
    w, scales = torch.randint(-8, 8, (6, 32)).char(), torch.rand(6, 2) + 0.1
    zero_points, int4 = torch.randint(-2, 3, (6, 2)), (-8, 7, torch.int8)

    def forward(_, x):
        ranges = getattr(decomposed, f"choose_qparams_{choose}")(x, torch.int8)
        q = decomposed.quantize_per_token(x, *ranges, *INT8)
        x = decomposed.dequantize_per_token(q, *ranges, *INT8, torch.float32)
        if not is_grouped:
            return F.linear(x, decomposed.dequantize_per_channel(w, scales[:, 0], None, 0, *int4))
        settings = (scales, zero_points, *int4, 16, torch.float32)
        return F.linear(x, decomposed.dequantize_per_channel_group(w, *settings))

    module, x = module_of(forward), torch.randn(17, 3, 32)
    qmodel = from_torch(module, x[:2])
    (layer,) = qmodel.summary().layers
    expected = ("float32", "int4") if is_grouped else ("int8", "int8")
    assert (layer.input_dtype, layer.weight_dtype) == expected
    assert_matches(qmodel, module, x)
    if is_grouped:
        jqnn.save(qmodel, tmp_path / "model.jqnn")
        assert_matches(jqnn.load(tmp_path / "model.jqnn"), module, x)


def test_the_affine_operators_of_torchao():
    from torchao import quantization

    module, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 5)).eval(), torch.randn(17, 32)
    config = quantization.Int8DynamicActivationIntxWeightConfig(
        torch.int4, quantization.PerGroup(16)
    )
    quantization.quantize_(module, config)
    qmodel = from_torch(torch.export.export(module, (x[:2],), dynamic_shapes=[BATCH]))
    assert [layer.weight_dtype for layer in qmodel.summary().layers] == ["int4"] * 2
    assert_matches(qmodel, module, x)


def test_weights_alone_stay_codes(tmp_path):
    x = torch.randn(4, 32)
    module = converted(mlp(), Layers(None, per_channel(-127, 127, 0)), x)
    qmodel = from_torch(module, x)
    assert [(each.name, each.weight_dtype) for each in qmodel.summary().layers] == [
        (name, "int8") for name in MLP
    ]
    assert_close(qmodel, module, x[:3])
    assert_travels(qmodel, x, tmp_path)


def test_an_embedding_keeps_its_fractional_zero_points():
    from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

    ids = torch.randint(100, (4, 5))
    module = converted(nn.Sequential(nn.Embedding(100, 64)), EmbeddingQuantizer(), ids)
    qmodel = from_torch(module, ids)
    assert qmodel.summary().nbytes < 2 * 100 * 64
    assert_same(qmodel, module, ids[:3])


def test_a_transposed_convolution_needs_scales_for_its_outputs():
    codes = annotations.QuantizationSpec(
        torch.int8, pt2e.MinMaxObserver, -128, 127, torch.per_tensor_affine
    )
    layer, x = nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2)), torch.randn(9, 4, 3, 3)
    module = converted(layer, Layers(codes, per_channel(-127, 127, 1)), x)
    qmodel = from_torch(module, x)
    assert layers_of(qmodel) == {"0": "int8"}
    assert_matches(qmodel, module, x)
    module = converted(layer, Layers(codes, per_channel(-127, 127, 0)), x)
    with pytest.warns(UserWarning, match="these convolutions multiply floats: 0"):
        assert_matches(from_torch(module, x), module, x)


def test_refusals():
    x, chosen = torch.randn(4, 32), quantizer("per-tensor")
    with pytest.raises(ValueError, match=r"prepared but never converted: call convert_pt2e"):
        from_torch(prepared(mlp(), chosen, x), x)
    with pytest.raises(ValueError, match=r"numerics='torch-x86' does not fit.* a PT2E model"):
        from_torch(converted(mlp(), chosen, x), x, numerics="torch-x86")
    with pytest.raises(ValueError, match=r"numerics='torch-pt2e' does not fit.* no PT2E model"):
        from_torch(mlp().eval(), x, numerics="torch-pt2e")

    network = nn.Sequential(nn.Linear(32, 4), nn.Dropout())
    module = converted(network, quantizer("per-tensor", is_qat=True), x, trains=True)
    with pytest.raises(ValueError, match=r"'1' \(aten::dropout\).*move_exported_model_to_eval"):
        from_torch(module, x)
    assert_matches(from_torch(pt2e.move_exported_model_to_eval(module), x), module, x)

    odd = module_of(lambda _, x: x.cumprod(1))
    with pytest.raises(ValueError, match=r"aten::cumprod, at '1'"):
        from_torch(converted(nn.Sequential(mlp(), odd), chosen, x), x)
    # What `use_reference_representation=True` makes of a layer.
    sums = module_of(lambda _, q: out_dtype(torch.ops.aten.mm.default, torch.int32, q, q.T))
    with pytest.raises(ValueError, match="higher_order::out_dtype"):
        from_torch(sums, x.char())
    fp8 = module_of(lambda _, x: decomposed.quantize_per_tensor(x, 1, 0, -9, 9, torch.float8_e5m2))
    with pytest.raises(ValueError, match="quantize_per_tensor with dtype='float8_e5m2'"):
        from_torch(fp8, x)

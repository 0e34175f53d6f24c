"""Every operator beside LiteRT's reference kernels."""

import jax
import numpy as np
import pytest

from jqnn.interop import verify
from jqnn.interop.tflite_in import OPERATORS, from_tflite, run_in_runtime
from tests.interop.tflite_cases import CASES, drawn
from tests.interop.tflite_draws import Draw
from tests.interop.tflite_files import File, Tensor, constant, write
from tests.interop.tflite_measure import differences, pairs

QUICK = (
    "activations-int8",
    "resizes-uint8",
    "moves-int8",
    "indexing-float32",
    "open_sequence-float32",
    "sums_past_int32-int16",
)
# Other types of the same operators, which only `tflite_measure` has time for.
TWINS = (
    *(f"{name}-uint8" for name in ("activations", "arithmetic", "comparisons", "normalizations")),
    *(f"{name}-uint8" for name in ("pools", "reductions", "transposed_convolutions")),
    *(f"{name}-int32" for name in ("comparisons", "plain_functions")),
    *("indexing-int8", "moves-float32", "comparisons-float32"),
    *(f"{name}-int16" for name in ("indexing", "moves", "open_picture", "transposed_convolutions")),
    *("densified_weights-float32", "plain_lstm-int8", "stacked_lstms-int8"),
)
BESIDE_TIES = 7  # a draw in which a multiplier that passes through float32 changes codes


@pytest.fixture
def litert():
    pytest.importorskip("ai_edge_litert")


def test_the_cases_hold_every_operator():
    assert {name for case in CASES for name, *_ in drawn(case, 0).nodes} == set(OPERATORS)


@pytest.mark.parametrize(
    "case",
    [
        *QUICK,
        *(pytest.param(c, marks=pytest.mark.thorough) for c in CASES if c not in QUICK + TWINS),
    ],
)
@pytest.mark.oracles
def test_operators_match_the_runtime(litert, case, tmp_path):
    assert differences(pairs(drawn(case, BESIDE_TIES), tmp_path)) == {}


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["dense-int8", "conversions-int8"])
@pytest.mark.parametrize("seed", [0, 2], ids=["on ties", "any scales"])
@pytest.mark.oracles
def test_other_draws_match_the_runtime(litert, case, seed, tmp_path):
    assert differences(pairs(drawn(case, seed), tmp_path)) == {}


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize("case", ["tabulated_functions-int16", "sums_past_int32-int16"])
@pytest.mark.oracles
def test_int16_codes_stay_exact_with_traced_parameters(litert, case, tmp_path):
    f = drawn(case, 2)
    expected = run_in_runtime(path := f.write(tmp_path / "model.tflite"), f.feeds)
    run = jax.jit(jax.vmap(lambda qmodel, *x: qmodel(*x), (None, *[0] * len(f.feeds))))
    found = run(from_tflite(path, outputs=list(expected)), *(x[:, None] for x in f.feeds))
    for y, (name, codes) in zip(found, expected.items(), strict=True):
        np.testing.assert_array_equal(y.reshape(codes.shape), codes, name)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["coral_lstm_mnist_int8", "tflm_seanet_conv_int16"])
@pytest.mark.oracles
def test_published_files_give_the_runtimes_codes(litert, shared_data, name):
    result = verify(shared_data / "more_models" / f"{name}.tflite")
    assert {each.max_abs_diff for each in result.layers.values()} == {0}


@pytest.mark.oracles
def test_every_signature_is_verified(litert, tmp_path):
    files = [Draw("int16", seed) for seed in (0, 1)]
    for f, name in zip(files, ("ABS", "RELU"), strict=True):
        f.op("MUL", [f.op(name, [f.x(5)], f.out()), f.x(5)], f.out(), **f.fused())
    path = write(tmp_path / "two.tflite", files, ["one", "two"])
    result = verify(path)
    assert list(result.layers) == ["one/abs_0_0", "one/mul_1_0", "two/relu_0_0", "two/mul_1_0"]
    assert result.first_difference is None
    assert list(verify(path, *files[1].feeds, signature="two").outputs) == ["mul_1_0"]
    with pytest.raises(ValueError, match=r"inputs need signature=.*\['one', 'two'\]"):
        verify(path, *files[1].feeds)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.oracles
def test_log_softmax_and_any_beta_give_the_runtimes_codes(litert, dtype, tmp_path):
    f, info = File(), np.iinfo(dtype)
    codes = np.random.default_rng(0).integers(info.min, info.max, (1, 4000, 9), dtype, True)
    for scale in (0.003, 0.031, 0.0617, 0.21):
        x = f.input(codes, scale, 3)
        f.op("LOG_SOFTMAX", [x], Tensor(dtype, 1 / 16, info.max))
        f.op("SOFTMAX", [x], Tensor(dtype, 1 / 256, info.min), beta=0.3)
    assert differences(pairs(f, tmp_path)) == {}


@pytest.mark.thorough
@pytest.mark.oracles
def test_div_differs_only_where_the_quotient_rounds_to_zero(litert, tmp_path):
    f, codes = File(), np.arange(-128, 128, dtype=np.int8)
    a, b = f.input(codes[None, :, None], 0.03), constant(codes[codes != 0], 0.05)
    f.op("DIV", [a, b], Tensor("int8", 0.07), fused_activation_function="NONE")
    with pytest.warns(UserWarning, match="DIV at 'div_0_0'.*overflow"):
        ((y, expected),) = pairs(f, tmp_path).values()
    is_small = np.abs(codes[:, None] / codes[codes != 0] * 0.03 / 0.05 / 0.07) < 0.5
    np.testing.assert_array_equal(y[0], np.where(is_small, 0, expected[0]))


@pytest.mark.oracles
def test_the_runtime_says_why_it_cannot_run(litert, tmp_path):
    f = Draw("float32", 0)
    f.op("Unheard", [f.x(3)])
    path = f.write(tmp_path / "custom.tflite")
    with pytest.raises(ValueError, match=r"LiteRT cannot run .*custom.tflite.*Unheard"):
        run_in_runtime(path, f.feeds)
    with pytest.raises(ValueError, match=r"'t0' is float32\[1, 3\], but its feed is int8\[2, 3\]"):
        run_in_runtime(path, [np.zeros((2, 3), np.int8)])
    with pytest.raises(ValueError, match="1 inputs, but feeds has 0"):
        run_in_runtime(path, [])

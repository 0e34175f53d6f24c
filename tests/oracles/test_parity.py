"""jqnn against the stored results of the runtimes. CI also runs `record` and `measure` live."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jqnn
from tests import reference
from tests.compiled import as_on_accelerators
from tests.oracles.cases import Case, Maker, all_cases, conv3d_cases

f32 = np.float32


@pytest.fixture(scope="module")
def golden():
    with np.load(Path(__file__).with_name("golden.npz")) as stored:
        return {name.removeprefix("0/"): codes for name, codes in stored.items()}


@pytest.mark.sampled(quick=40, thorough=100)
@pytest.mark.parametrize("case", list(all_cases()), ids=str)
def test_the_runtime_gives_the_same_integers(golden, case):
    arguments = case.arguments()
    # XLA takes other liberties with constants than with arguments, so one program has both.
    for found in jax.jit(lambda *traced: (case.run(*traced), case.run(*arguments)))(*arguments):
        assert found.dtype == golden[str(case)].dtype
        assert jqnn.compare(golden[str(case)], found).max_abs_diff <= (0 if case.is_exact else 1)


@pytest.mark.sampled(quick=3, thorough=15)
@pytest.mark.parametrize("case", [case for case in all_cases() if case.is_exact], ids=str)
def test_the_integers_survive_a_gpus_division(golden, case, approximate_division):
    for found in as_on_accelerators(case.run, *case.arguments()):
        assert jqnn.compare(golden[str(case)], found).max_abs_diff == 0


def test_a_float_simulation_fails_on_the_tie_rich_3d_case(golden):
    for case in conv3d_cases():
        x, w, bias, out = case.arguments()
        if "rich" in case.name and case.options["activation"] is None:
            reals = [reference.reals(q).astype(f32) for q in (x, w)]
            y = reference.conv(*reals, (2, 2, 2), [(1, 1)] * 3, None, 3) + (
                0 if bias is None else bias
            )
            assert np.any(reference.rounded(y, out) != golden[str(case)])


def test_x86_convolutions_scale_by_input_then_weight():
    """oneDNN's order with VNNI. The live cases leave it open, to run on any CPU."""
    maker = Maker("torch-fbgemm", "uint8", 0)
    maker.random, differences = np.random.RandomState(1), 0
    for _ in range(4):
        (x, w, bias), out = maker.layer((2, 11, 11, 3), (3, 3, 3, 24), per_channel=True)
        sums = f32(reference.conv(x.codes.astype(int) - int(x.p.zero_point), w.codes.astype(int)))
        scale = 1 / (1 / x.p.scale)
        expected, regrouped = (
            np.clip(np.round((y + bias) * (1 / out.scale) + f32(out.zero_point)), 0, 255)
            for y in (sums * scale * w.p.scale, sums * (scale * w.p.scale))
        )
        case = Case("", "torch-x86", "conv", (x, w, bias), out)
        np.testing.assert_array_equal(case.run(*case.arguments()), expected)
        differences += np.sum(expected != regrouped)
    assert differences

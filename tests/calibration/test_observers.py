import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jqnn.calibration import MSE, MinMax, MovingAverage, Percentile

OBSERVERS = [MinMax(), MovingAverage(0.75), Percentile(99), MSE(4)]
each_observer = pytest.mark.parametrize("observer", OBSERVERS, ids=lambda o: type(o).__name__)
BATCHES = (np.random.default_rng(0).laplace(size=(6, 4000)) + 1).astype(np.float32)


def state_after(observer, batches):
    return functools.reduce(observer.update, batches, observer.init())


def observed(observer, batches):
    return np.array(observer.finish(state_after(observer, batches)))


def squared_error(x, low, high, bits, symmetric):
    if symmetric:
        most = 2 ** (bits - 1) - 1
        step = max(-low, high) / most
        return np.mean((np.clip(np.round(x / step), -most, most) * step - x) ** 2)
    step = (high - low) / (2**bits - 1)
    zero = np.round(-low / step)
    return np.mean((np.clip(np.round(x / step), -zero, 2**bits - 1 - zero) * step - x) ** 2)


def test_the_moving_average_starts_at_the_first_batch():
    expected = np.array([BATCHES[0].min(), BATCHES[0].max()], np.float64)
    for x in BATCHES[1:]:
        expected = 0.75 * expected + 0.25 * np.array([x.min(), x.max()])
    np.testing.assert_allclose(observed(MovingAverage(0.75), BATCHES), expected, rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-20, 1, 1e30])
@pytest.mark.parametrize("percentile", [50, 90, 99.9, 100])
def test_percentiles_are_numpys(percentile, unit):
    x = BATCHES * np.float32(unit)
    expected = np.percentile(x, [100 - percentile, percentile], method="hazen")
    np.testing.assert_allclose(observed(Percentile(percentile), x), expected, rtol=0.01)


def test_one_wild_value_does_not_blur_the_percentile():
    found = observed(Percentile(99), [*BATCHES, np.float32([1e30])])
    np.testing.assert_allclose(found, np.percentile(BATCHES, [1, 99]), rtol=0.01)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("bits", "least"), [(2, -np.inf), (4, 0), (8, -np.inf)])
def test_mse_is_as_good_as_trying_every_range(bits, least, symmetric):
    x, shares = np.maximum(BATCHES, least), np.linspace(0.1, 1, 24)
    best = min(
        squared_error(x, x.min() * a, x.max() * b, bits, symmetric) for a in shares for b in shares
    )
    found = observed(MSE(bits, symmetric), x)
    assert squared_error(x, *found, bits, symmetric) <= 1.02 * best


@pytest.mark.sampled(quick=1)
@each_observer
def test_streams_merge_and_run_under_scan_and_vmap(observer):
    expected = observed(observer, BATCHES)
    parts = [state_after(observer, part) for part in ([], BATCHES[:2], [[]], BATCHES[2:])]
    merged = observer.finish(functools.reduce(observer.merge, parts))
    np.testing.assert_allclose(merged, expected, rtol=1e-6)

    def scanned(batches):
        state, _ = jax.lax.scan(
            lambda s, x: (observer.update(s, x), None), observer.init(), batches
        )
        return observer.finish(state)

    found = jax.jit(jax.vmap(scanned))(jnp.stack([BATCHES, 4 * BATCHES]))
    np.testing.assert_allclose(np.array(found).T, [expected, 4 * expected], rtol=1e-6)
    assert found.qparams().scale.shape == (2,)


@each_observer
@pytest.mark.parametrize("batches", [[], [[-np.inf, 1, 2]], [[0, 1, 2], [1, np.nan, 2], [0, 1, 2]]])
def test_bad_data_gives_no_parameters(observer, batches):
    with pytest.raises(ValueError, match="NaN, infinity or no data"):
        observer.finish(state_after(observer, batches)).qparams()


@each_observer
def test_zeros_give_a_usable_scale(observer):
    assert observer.finish(state_after(observer, [[0, 0, 0]])).qparams().scale == 1


@pytest.mark.thorough
def test_settings_can_be_traced_and_are_checked_when_they_are_not():
    state = state_after(MSE(), BATCHES)
    highs = jax.vmap(lambda bits: MSE(bits).finish(state).high)(jnp.array([2, 4]))
    assert highs[0] < highs[1] == MSE(4).finish(state).high
    for make, message in [
        (lambda: Percentile(0.999), "percentile must be from 50 to 100, got 0.999"),
        (lambda: MovingAverage(2), "momentum must be from 0 to 1, got 2"),
        (lambda: MSE(1), "bits must be a whole number from 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()

"""A plain call on a CPU, whose executable keeps packed weights. None may ever be another's."""

import concurrent.futures
import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import jqnn
from jqnn.graph.jaxpr.prepacking import CONSTANT_ATTRIBUTE
from jqnn.kernels import conv
from jqnn.model import compiled, executables
from jqnn.model.qmodel import flat_call
from tests.models import unchecked

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU prepacks")
LAYOUT = ("NHWC", "HWIO", "NHWC")


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def network(x):
    for seed in range(2):
        w = noise(3, 3, 32, 32, seed=seed) / 17
        x = jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAYOUT))
    return x.mean(1) @ noise(32, 160)


X = noise(2, 12, 12, 32)


@pytest.fixture(scope="module")
def qmodel():
    return jqnn.quantize_model(network, [X], "w8a8")


def other(qmodel, seed):
    """A model of the same structure, in new memory, with other codes."""

    def changed(leaf):
        is_weight = leaf.dtype == jnp.int8 and leaf.ndim > 1
        return jnp.asarray(np.roll(np.asarray(leaf), seed, -2) if is_weight else np.array(leaf))

    return jax.tree.map(changed, qmodel)


def aligned(x):
    """A copy whose memory JAX can use as it lies."""
    memory = np.empty(x.nbytes + 64, np.uint8)
    own = memory[-memory.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    own[...] = x
    return own


def assert_right(model, x=X):
    """Against the program that every model shares, which packs at each call."""
    np.testing.assert_array_equal(model(x), flat_call(model, [x])[0])


@pytest.fixture
def compilations():
    """Each one so far. A program that comes from the persistent cache does not count."""
    counts = {"/jax/core/compile/backend_compile_duration": 1}
    counts["/jax/compilation_cache/cache_retrieval_time_sec"] = -1
    seen = []

    def listen(event, duration, **_):
        seen.append(counts.get(event, 0))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield lambda: sum(seen)
    jax.monitoring.unregister_event_duration_listener(listen)


def test_canary_xla_keeps_a_marked_operand_and_knows_it_by_its_address():
    def product(x, flat):
        w = set_xla_metadata(flat.reshape(256, 256), **{CONSTANT_ATTRIBUTE: "true"})
        return lax.dot(x, w, preferred_element_type=jnp.int32)

    codes = aligned(np.ones(2**16, np.int8))
    x, w = np.ones((16, 256), np.int8), jax.device_put(codes, may_alias=True)
    assert w.unsafe_buffer_pointer() == codes.ctypes.data
    program = jax.jit(product).lower(x, w).compile(dict(compiled.OPTIONS))
    assert CONSTANT_ATTRIBUTE in program.as_text()
    assert (np.asarray(program(x, w)) == 256).all()
    codes[:] = 2
    assert (np.asarray(program(x, w)) == 256).all()
    assert (np.asarray(program(x, jnp.full(2**16, 2, jnp.int8))) == 512).all()


def test_the_copy_is_as_large_as_the_weights_and_made_once_for_a_shape(qmodel):
    model = other(qmodel, 0)
    assert model.prepacked_nbytes == 0
    assert_right(model)
    kept, weights = model.prepacked_nbytes, 2 * 9 * 32 * 32 + 32 * 160
    assert weights <= kept <= weights * (16 if conv.lacks_int8_dots() else 1.1)
    assert_right(model, X + 1)
    assert model.prepacked_nbytes == kept


@pytest.mark.parametrize("is_cached", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_models_that_are_made_and_freed_at_one_address(qmodel, is_cached):
    if is_cached:  # the program then comes from the persistent cache, and cannot be copied
        other(qmodel, 0)(X)
        jax.clear_caches()
    memory, results = jax.tree.map(lambda x: aligned(np.asarray(x)), qmodel), set()
    for seed in range(6):
        jax.tree.map(np.copyto, memory, jax.tree.map(np.asarray, other(qmodel, seed)))
        assert_right(model := jax.tree.map(lambda x: jax.device_put(x, may_alias=True), memory))
        assert model.prepacked_nbytes
        results.add(np.asarray(model(X)).tobytes())
        del model
    assert len(results) == 6


def test_many_models_of_one_structure_compile_once(qmodel, compilations):
    models = [other(qmodel, seed) for seed in range(compiled._MOST_OWNERS + 3)]
    models[0](X)
    first = compilations()
    results = [model(X) for model in models]
    assert compilations() == first
    assert sum(bool(model.prepacked_nbytes) for model in models) <= compiled._MOST_OWNERS
    for model, y in [*zip(models, results, strict=True)] * 2:  # some have had to make room
        np.testing.assert_array_equal(model(X), y)
        assert_right(model)


def test_edited_leaves_and_other_weights(qmodel):
    before = np.asarray(qmodel(X))
    name, layer = next(iter(qmodel.layers.items()))
    odd = jqnn.QTensor(layer.weight.values | 1, layer.weight.qparams)
    scaled = jax.tree.map(lambda x: x * 1.5 if x.dtype == jnp.float32 else x, qmodel)
    for model in (qmodel.with_weights({name: odd}), scaled):
        assert_right(model)
        assert (np.asarray(model(X)) != before).any()
    np.testing.assert_array_equal(qmodel(X), before)


def test_leaves_that_can_change_in_place_are_not_packed(qmodel):
    model = jax.tree.map(np.array, qmodel)
    before = np.asarray(model(X))
    for leaf in jax.tree.leaves(model):
        if leaf.ndim > 1:
            leaf[...] = np.roll(leaf, 1, -2)
    np.testing.assert_array_equal(model(X), other(qmodel, 1)(X))
    assert (np.asarray(model(X)) != before).any()


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_model_whose_leaves_were_donated(qmodel):
    model = jax.tree.map(jnp.copy, qmodel)
    before = np.asarray(model(X))

    @jax.jit(donate_argnums=0)
    def negated(model):
        return jax.tree.map(lambda x: -x if x.ndim > 1 else x, model)

    assert_right(new := negated(model))
    assert (np.asarray(new(X)) != before).any()
    try:
        after = model(X)
    except (RuntimeError, ValueError) as error:
        assert "deleted" in str(error)  # noqa: PT017 (a stale result is the fault)
    else:
        np.testing.assert_array_equal(after, before)


def test_threads_share_some_models_and_make_others(qmodel):
    shared = [other(qmodel, seed) for seed in range(2)]
    expected = [np.asarray(flat_call(other(qmodel, seed), [X])[0]) for seed in range(6)]

    def work(turn):
        seed = turn % 6
        model = shared[seed] if seed < 2 else other(qmodel, seed)
        return all((np.asarray(model(X)) == expected[seed]).all() for _ in range(5))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(18)))


def test_transformations_do_not_take_the_packed_weights(qmodel):
    models = [other(qmodel, seed) for seed in range(3)]
    expected = np.stack([model(X) for model in models])
    call = jax.jit(lambda model: model(X))
    np.testing.assert_array_equal([call(model) for model in models], expected)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    np.testing.assert_array_equal(jax.vmap(call)(stack), expected)
    assert CONSTANT_ATTRIBUTE not in jax.jit(models[0]).lower(X).as_text()
    assert jax.make_jaxpr(lambda: models[0](X))().eqns


@pytest.mark.sampled(quick=1, thorough=2)
@pytest.mark.parametrize("setting", [jax.debug_nans, jax.checking_leaks])
def test_debugging_settings_take_the_plain_program(qmodel, setting):
    model = other(qmodel, 0)
    with setting(True) if setting is jax.debug_nans else setting():
        np.testing.assert_array_equal(model(X), flat_call(qmodel, [X])[0])
    assert model.prepacked_nbytes == 0


def test_the_limit_holds_for_all_shapes_together(qmodel):
    assert_right(model := other(qmodel, 0))
    limit = model.prepacked_nbytes * 3 // 2
    for own, least in ((model.with_prepacking(limit), limit // 2), (model.with_prepacking(0), 0)):
        for x in (X, noise(3, *X.shape[1:])):
            assert_right(own, x)
        assert least <= own.prepacked_nbytes <= 2 * least + 1
    with pytest.raises(ValueError, match="limit must be at least 0, got -1"):
        model.with_prepacking(-1)


def test_entry_points_keep_their_limits(qmodel):
    entries = jqnn.EntryPoints({"b": qmodel.with_prepacking(0), "a": qmodel})
    for own, kept in ((entries, [False, True]), (entries.with_prepacking(2**20), [True, True])):
        for model in own.values():
            assert_right(model)
        assert [model.prepacked_nbytes > 0 for model in own.values()] == kept


def test_a_copy_starts_afresh_and_a_freed_model_leaves_nothing(qmodel):
    assert_right(model := other(qmodel, 1))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.prepacked_nbytes == 0
        np.testing.assert_array_equal(twin(X), model(X))
    ((instance, _),) = model._executables._calls.values()
    held = [weakref.ref(x) for x in (instance.run, *jax.tree.leaves(model))]
    del model, instance
    gc.collect()
    assert not any(each() is not None for each in held)


@pytest.mark.thorough
def test_clearing_jaxs_caches_frees_the_programs(qmodel):
    assert_right(model := other(qmodel, 0))
    assert executables._compiled
    kept = model.prepacked_nbytes
    jax.clear_caches()
    gc.collect()
    assert not executables._compiled
    assert model.prepacked_nbytes == 0
    assert_right(model)
    assert model.prepacked_nbytes == kept


def test_a_mark_that_xla_has_moved_to_a_result_is_refused(qmodel, monkeypatch):
    mark = f'frontend_attributes={{{CONSTANT_ATTRIBUTE}="true"}}'
    assert compiled.only_weights_are_constant(f"%a = s8[4,4]{{1,0}} bitcast(%w.1), {mark}")
    assert not compiled.only_weights_are_constant(f"%a = s32[4,4]{{1,0}} fusion(%x, %w), {mark}")
    monkeypatch.setattr(compiled, "only_weights_are_constant", lambda text: False)
    assert_right(model := other(qmodel, 0), noise(5, *X.shape[1:]))
    assert model.prepacked_nbytes < 5000


def test_if_xla_drops_an_option_the_plain_program_runs(qmodel, monkeypatch):
    monkeypatch.setattr(compiled, "OPTIONS", (("xla_no_such_option", 1),))
    with pytest.warns(UserWarning, match="without prepacked weights.*xla_no_such_option"):
        assert_right(other(qmodel, 0), noise(7, *X.shape[1:]))


def normed(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def looping(x):
    """One weight for all steps, a stack with one for each, a branch, and a while loop."""
    w, stack = noise(96, 96) / 10, noise(3, 96, 96, seed=1) / 10
    x = lax.scan(lambda x, own: (normed(jnp.tanh(x @ w) @ own), None), x, stack)[0]
    x = lax.cond(x[0, 0] > 0, lambda x: x @ w.T, lambda x: x @ stack[0], x)
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, normed(s[1] @ w)), (0, x))[1]


@pytest.mark.sampled(quick=1, thorough=5)
@pytest.mark.parametrize("recipe", ["w8a8-dynamic", "w8a8", "w4a8-dynamic", "nf4", "fp8", "w8"])
def test_loops_and_norms_give_the_bits_that_jit_gives(recipe):
    x = noise(20, 96)
    model = jqnn.quantize_model(looping, [x, -x], unchecked(recipe))
    for given in (x, -x, x):
        assert_right(model, given)


@pytest.mark.thorough
def test_a_cpu_without_int8_dots_takes_winograds_form(monkeypatch):
    monkeypatch.setattr(conv, "lacks_int8_dots", lambda: True)
    x = noise(1, 13, 14, 32)  # a shape that no other test has traced
    model = jqnn.quantize_model(network, [x], "w8a8")
    assert_right(model, x)
    assert model.prepacked_nbytes > 2 * 16 * 32 * 32 * 4

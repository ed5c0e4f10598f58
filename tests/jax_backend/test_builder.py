"""Where JAX's habits differ from twinrl's meanings."""

import pickle

import jax
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.models import THREE, normal
from tests.test_package import python
from twinrl.core.errors import InputError, UnsupportedError
from twinrl.jax_backend.ops import JaxOps

VECTOR = spaces.Box(-np.inf, np.inf, (4,))
DROPOUT = {"encoder": {"type": "stack", "layers": [{"type": "dropout", "rate": 0.5}]}, "head": None}
ONES = np.ones((16, 4), np.float32)


def build(spec, space=VECTOR, **options):
    return twinrl.build(spec, space, THREE, "jax", **options)


def test_it_is_made_of_flaxs_own_layers():
    model = build({"encoder": {"type": "mlp", "hidden": [5]}, "memory": "gru"})
    assert isinstance(model, nnx.Module)
    kinds = {type(module) for _, module in nnx.iter_modules(model)}
    assert {nnx.Linear, nnx.GRUCell} <= kinds
    assert_array_equal(
        model.encoder.layers[0].kernel[...], twinrl.get_weights(model)["encoder.layers.0.kernel"]
    )


def test_only_what_learns_is_a_param():
    model = build({"preprocessors": ["normalize"], "freeze": ["encoder"]})
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert set(nnx.state(each, nnx.Param)) == {"head"}
        assert set(nnx.state(each, nnx.BatchStat)) == {"preprocessors"}


def test_a_name_that_a_module_has_already_hides_nothing():
    space = spaces.Dict(train=VECTOR, deterministic=VECTOR)
    model = build({"encoder": {"type": "multi_input", "inputs": dict.fromkeys(space, "mlp")}}, space)
    model.train()
    obs = dict.fromkeys(space, ONES)
    expected = twinrl.predict(twinrl.convert(model, "numpy"), obs)["value"]
    assert_allclose(twinrl.predict(model, obs)["value"], expected, atol=1e-6)


def test_dropout_draws_anew_at_each_compiled_call_and_follows_the_seed():
    drop = nnx.jit(lambda model: model(ONES, training=True)["features"])
    model = build(DROPOUT)
    first = drop(model)
    copy = pickle.loads(pickle.dumps(model))
    second = drop(model)
    assert (first != second).any()
    assert_array_equal(drop(copy), second)
    assert_array_equal(drop(build(DROPOUT)), first)
    assert (drop(build(DROPOUT, seed=1)) != first).any()


@pytest.mark.slow
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, nnx.Rngs])
def test_noise_may_come_from_an_argument(make):
    @nnx.jit
    def draw(dropout, policy, generator):
        actions = twinrl.distribution(policy, policy(ONES)).sample(generator)
        return dropout(ONES, training=True, noise=generator)["features"], actions

    models = build(DROPOUT), build({})
    for first, same, other in zip(*(draw(*models, make(seed)) for seed in (0, 0, 1)), strict=True):
        assert_array_equal(first, same)
        assert (first != other).any()


def test_a_compiled_sample_with_no_generator_is_refused():
    sample = nnx.jit(lambda model, rng=None: twinrl.distribution(model, model(ONES)).sample(rng))
    with pytest.raises(InputError, match="the same at each call"):
        sample(build({}))


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=2**40), spaces.Box(0, 2**33, (2,), np.int64)])
def test_a_space_of_wide_integers_needs_64_bits(space):
    with pytest.raises(UnsupportedError, match=r"obs: .* more than 32 bits"):
        build({}, space)
    obs = np.full((1, *space.shape), space.start + 1 if isinstance(space, spaces.Discrete) else 2**32 + 1)
    with jax.enable_x64(True):
        model = build({"encoder": {"type": "stack", "layers": []}, "head": None}, space)
        assert_array_equal(model(obs)["features"], twinrl.convert(model, "numpy")(obs)["features"])


def test_a_wide_integer_does_not_wrap_around_into_its_space():
    model = build({}, spaces.Discrete(3))
    for call in (model, lambda obs: twinrl.predict(model, obs)):
        with pytest.raises(InputError, match="expected a whole number from 0 to 2"):
            call(np.array([2**32 + 1]))


def test_an_index_out_of_range_is_not_clamped():
    ops = JaxOps()
    table, index = ops.asarray([1.0, 2.0]), ops.asarray([2], "int")
    with pytest.raises(IndexError):
        ops.take(table, index)
    assert np.isnan(jax.jit(ops.take)(table, index)).all()


def test_float64_needs_no_setting_but_is_never_rounded_by_a_transform():
    model = build({}, dtype="float64")
    obs = normal(2, 4)
    expected = twinrl.convert(model, "numpy")(obs)["value"]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(np.asarray(each(obs)["value"]), expected, rtol=1e-12)
    assert not jax.config.jax_enable_x64
    with pytest.raises(UnsupportedError, match="would round it to float32"):
        nnx.jit(lambda model: model(obs))(model)


def test_models_whose_bounds_are_nearly_equal_share_no_program():
    def mode(high):
        spec = {"head": {"type": "actor_critic", "distribution": "squashed_gaussian"}}
        model = twinrl.build(spec, VECTOR, spaces.Box(0, high, (1,)), "jax")
        return best(model)

    best = nnx.jit(lambda model: twinrl.distribution(model, model(0 * ONES)).mode())
    assert_allclose(mode(2e-9), 2 * mode(1e-9))


def test_a_native_piece_is_refused_by_name(own_registries):
    class OfTorch(twinrl.Layer):
        def build(self, scope, shape):
            return scope.native("net", shape, torch=object), shape

    with pytest.raises(UnsupportedError, match=r"encoder\.layers\.0\.net is native to torch"):
        build({"encoder": {"type": "stack", "layers": [OfTorch]}})


@pytest.mark.slow
def test_it_trains_alone_changes_no_setting_and_loads_no_cloud_client(tmp_path):
    program = """
import jax, twinrl
before = dict(jax.config.values)
config = {"algorithm": {"type": "ppo", "num_envs": 1, "rollout_steps": 16, "batch_size": 16}, "env": "CartPole-v1"}
model = twinrl.train({**config, "steps": 16}, progress=False)
assert type(model).__name__ == "JaxModel"
assert dict(jax.config.values) == before
assert not [name for name in sys.modules if name.startswith(("orbax", "gcsfs", "google.auth", "google.cloud."))]
"""
    done = python(program, ["torch", "tensorflow", "keras"], tmp_path)
    assert done.returncode == 0, done.stderr

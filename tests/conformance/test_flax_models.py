"""What Flax does to its own modules works on a twinrl model, or is refused. A new case is one entry of `CASES`."""

import copy
import functools
import pickle

import jax
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import twinrl
from tests.conformance.native_models import VECTOR, Case, Subject, build, check
from tests.models import THREE

make_ours = functools.partial(build, backend="jax")


class Plain(nnx.Module):
    def __init__(self, network):
        rngs = nnx.Rngs(0)
        options = {"kernel_init": lambda key, shape, dtype: np.zeros(shape, dtype), "rngs": rngs}
        layers = [
            nnx.Conv(2, 3, (3, 3), padding="VALID", **options)
            if network == "conv"
            else nnx.Linear(4, 6, **options)
        ]
        if network == "norms":
            norm = nnx.BatchNorm(6, momentum=0.9, use_running_average=True, rngs=rngs)
            layers += [norm, nnx.Linear(6, 6, **options), nnx.LayerNorm(6, epsilon=1e-5, rngs=rngs)]
        self.encoder = nnx.Sequential(*layers)
        cell = functools.partial(
            nnx.OptimizedLSTMCell, recurrent_kernel_init=options["kernel_init"], **options
        )
        self.memory = nnx.data(nnx.RNN(cell(6, 3), rngs=False) if network == "lstm" else None)

    def __call__(self, x):
        y = self.encoder(x)
        if self.memory is not None:
            return {"features": self.memory(y, initial_carry=(np.zeros((len(x), 3), np.float32),) * 2)}
        return {"features": y.reshape(len(x), -1)}


def make_plain(network, seed):
    plain = Plain(network)
    return jax.tree.unflatten(jax.tree.structure(plain), jax.tree.leaves(make_ours(network, seed)))


def first(model, kind):
    return next(module for _, module in nnx.iter_modules(model) if isinstance(module, kind))


@nnx.jit
def features(model, x):
    return model(x)["features"]


def loss(model, x):
    return (model(x)["features"][..., 0] ** 2).mean()


def run(s, model=None):
    return [features(s.model if model is None else model, s.x)]


def after(change):
    def do(s):
        change(s.model)
        return run(s)

    return do


def set_on(kind, **settings):
    return lambda model: [setattr(first(model, kind), name, value) for name, value in settings.items()]


def statistics_after(change):
    def do(s):
        model = change(s.model) or s.model
        outputs = [features(model, s.x) for _ in range(2)]
        norm = first(model, nnx.BatchNorm)
        return [*outputs, norm.mean[...], norm.var[...]]

    return do


def with_momentum(model):
    model.train()
    first(model, nnx.BatchNorm).momentum = 0.3


def with_one_layer_in_eval(model):
    model.train()
    first(model, nnx.BatchNorm).eval()


def steps_of(wrt):
    def do(s):
        optimizer = nnx.Optimizer(s.model, optax.sgd(0.1, momentum=0.9), wrt=wrt)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model, s.x))

        for _ in range(2):
            step(s.model, optimizer)
        return run(s)

    return do


def pure_step(s):
    structure, state = nnx.split(s.model)
    gradients = jax.jit(jax.grad(lambda state: loss(nnx.merge(structure, state), s.x)))(state)
    nnx.update(s.model, jax.tree.map(lambda x, gradient: x - 0.1 * gradient, state, gradients))
    return run(s)


def through_msgpack(s):
    data = serialization.msgpack_serialize(jax.tree.leaves(nnx.state(s.model)))
    another = s.another()
    state = jax.tree.unflatten(jax.tree.structure(nnx.state(another)), serialization.msgpack_restore(data))
    nnx.update(another, state)
    return run(s, another)


def averaged(s):
    return run(s, jax.tree.map(lambda a, b: 0.75 * a + 0.25 * b, s.model, s.another()))


def ensemble(s):
    members = jax.tree.map(lambda *weights: np.stack(weights), s.model, s.another())
    return [nnx.jit(nnx.vmap(features, in_axes=(0, None)))(members, s.x)]


def gradient_of_each_row(s):
    by_row = nnx.vmap(lambda model, row: nnx.grad(loss)(model, row[None]), in_axes=(None, 0))
    return jax.tree.leaves(nnx.jit(by_row)(s.model, s.x))


def pickled_in_training(model):
    with_momentum(model)
    return pickle.loads(pickle.dumps(model))


def with_lora(model):
    replacement = nnx.LoRALinear(4, 6, lora_rank=2, b_initializer=nnx.initializers.ones, rngs=nnx.Rngs(0))
    vars(first(model, nnx.Linear)).update(vars(replacement))
    first(model, nnx.Linear).__class__ = nnx.LoRALinear


CASES = {
    "a call": Case(run),
    "a call with no jit": Case(lambda s: [s.model(s.x)["features"]]),
    "a call on images": Case(run, "conv"),
    "a call on sequences": Case(run, "lstm"),
    # Copies and files
    "deepcopy": Case(lambda s: run(s, copy.deepcopy(s.model)), "lstm"),
    "clone": Case(lambda s: run(s, nnx.clone(s.model))),
    "pickle": Case(lambda s: run(s, pickle.loads(pickle.dumps(s.model)))),
    "pickle in training mode": Case(statistics_after(pickled_in_training)),
    "msgpack": Case(through_msgpack, "lstm"),
    "an average of two models": Case(averaged),
    # Transforms
    "steps of Optax": Case(steps_of(nnx.Param), "lstm"),
    "steps of the kernels alone": Case(steps_of(nnx.All(nnx.Param, nnx.PathContains("kernel")))),
    "a step with split and jax.grad": Case(pure_step, "conv"),
    "an ensemble": Case(ensemble),
    "the gradient of each row": Case(gradient_of_each_row, "lstm"),
    "recomputed activations": Case(
        lambda s: jax.tree.leaves(nnx.jit(nnx.grad(nnx.remat(loss)))(s.model, s.x))
    ),
    # Modes
    "train": Case(statistics_after(lambda model: model.train())),
    "eval on one layer": Case(statistics_after(with_one_layer_in_eval)),
    "train on one layer": Case(statistics_after(lambda model: first(model, nnx.BatchNorm).train())),
    "train on one part": Case(statistics_after(lambda model: model.encoder.train())),
    "a view": Case(statistics_after(lambda model: nnx.view(model, use_running_average=False))),
    # Settings
    "momentum": Case(statistics_after(with_momentum)),
    "a batch norm's epsilon": Case(after(set_on(nnx.BatchNorm, epsilon=0.5)), leaves_the_spec=True),
    "a layer norm's epsilon": Case(after(set_on(nnx.LayerNorm, epsilon=0.5)), leaves_the_spec=True),
    "dilation and padding": Case(
        after(set_on(nnx.Conv, kernel_dilation=(2, 2), padding=1)), "conv", leaves_the_spec=True
    ),
    "no bias": Case(after(set_on(nnx.Linear, bias=None, use_bias=False)), leaves_the_spec=True),
    "a cell's activation": Case(
        after(set_on(nnx.OptimizedLSTMCell, activation_fn=nnx.relu)), "lstm", leaves_the_spec=True
    ),
    "LoRA": Case(after(with_lora), leaves_the_spec=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_agrees_with_a_plain_module_or_is_refused(case, tmp_path):
    ours = Subject(make_ours, case.network, tmp_path / "ours")
    check(case, ours, Subject(make_plain, case.network, tmp_path / "plain"))


@pytest.mark.slow
def test_a_policy_follows_the_steps_of_an_optimiser():
    model = twinrl.build({}, VECTOR, THREE, "jax")
    policy, obs = twinrl.Policy(model), np.ones(4, np.float32)
    wanted = (policy.act(obs, deterministic=True) + 1) % 3
    optimizer = nnx.Optimizer(model, optax.sgd(10.0), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        gradients = nnx.grad(lambda m: -twinrl.distribution(m, m(obs[None])).log_prob([wanted])[0])(model)
        optimizer.update(model, gradients)

    step(model, optimizer)
    assert policy.act(obs, deterministic=True) == wanted

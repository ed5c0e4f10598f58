import itertools

import numpy as np
import pytest
import scipy.stats
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from torch import distributions as td

import twinrl
from tests.models import THREE, VECTOR, build, gradients, normal
from tests.parity.catalogue import BOUNDED, MULTI


def make(space, inputs, backend="numpy", distribution=None, dtype="float64", **outputs):
    model = twinrl.build({"head": {"distribution": distribution}}, VECTOR, space, backend, dtype=dtype)
    return twinrl.distribution(model, {"dist_inputs": np.asarray(inputs, dtype), **outputs})


def close(dist, tensor, expected, atol=1e-5):
    assert_allclose(dist.ops.to_numpy(tensor), expected, atol=atol)


LOW, SPAN = (
    torch.tensor(BOUNDED.low).double().ravel(),
    torch.tensor(BOUNDED.high - BOUNDED.low).double().ravel(),
)
ORACLES = {
    "categorical": (THREE, 3, lambda x: td.Categorical(logits=x)),
    "bernoulli": (spaces.MultiBinary(4), 4, lambda x: td.Independent(td.Bernoulli(logits=x), 1)),
    "gaussian": (VECTOR, 8, lambda x: td.Independent(td.Normal(x[:, :4], x[:, 4:].exp()), 1)),
    "beta": (
        spaces.Box(0, 1, (4,)),
        8,
        lambda x: td.Independent(td.Beta(*(1 + torch.nn.functional.softplus(x)).chunk(2, 1)), 1),
    ),
}


@pytest.mark.parametrize("name", ORACLES)
def test_against_torch_distributions(backend, name):
    space, size, oracle = ORACLES[name]
    inputs = normal(2, 5, size)
    (p, q), (tp, tq) = (
        [make(space, x, backend, name) for x in inputs],
        [oracle(torch.tensor(x)) for x in inputs],
    )
    actions, log_prob = p.sample_and_log_prob(np.random.default_rng(0))
    expected = tp.log_prob(torch.tensor(p.ops.to_numpy(actions)).double())
    close(p, log_prob, expected, 1e-10)
    close(p, p.log_prob(actions), expected, 1e-10)
    close(p, p.entropy(), tp.entropy(), 1e-10)
    close(p, p.kl(q), td.kl_divergence(tp, tq), 1e-10)
    close(p, p.mode(), tp.mode, 1e-10)


def test_multi_categorical_is_a_sum_of_categoricals(backend):
    x, y = normal(2, 5, 9)
    dist, (ps, qs) = (
        make(MULTI, x, backend),
        ([td.Categorical(logits=part) for part in torch.tensor(z).split([2, 4, 3], 1)] for z in (x, y)),
    )
    actions = dist.ops.to_numpy(dist.sample(np.random.default_rng(0)))
    close(
        dist,
        dist.log_prob(actions),
        sum(p.log_prob(a) for p, a in zip(ps, torch.tensor(actions - MULTI.start).T, strict=True)),
    )
    close(dist, dist.entropy(), sum(p.entropy() for p in ps))
    close(dist, dist.kl(make(MULTI, y, backend)), sum(map(td.kl_divergence, ps, qs)))


@pytest.mark.parametrize("name", ["squashed_gaussian", "beta"])
def test_bounded_distributions_are_stretched_over_the_box(backend, name):
    x = 0.5 * normal(5, 8)
    dist, t = make(BOUNDED, x, backend, name), torch.tensor(x)
    if name == "beta":
        oracle = td.TransformedDistribution(ORACLES["beta"][2](t).base_dist, [td.AffineTransform(LOW, SPAN)])
        close(dist, dist.entropy(), ORACLES["beta"][2](t).entropy() + SPAN.log().sum())
    else:
        steps = [td.TanhTransform(), td.AffineTransform(LOW + SPAN / 2, SPAN / 2)]
        oracle = td.TransformedDistribution(ORACLES["gaussian"][2](t).base_dist, steps)
        with pytest.raises(NotImplementedError, match="no closed form"):
            dist.entropy()
    actions, log_prob = dist.sample_and_log_prob(np.random.default_rng(0))
    expected = oracle.log_prob(torch.tensor(dist.ops.to_numpy(actions)).reshape(5, 4)).sum(1)
    close(dist, log_prob, expected, 1e-8)
    close(dist, dist.log_prob(actions), expected, 1e-8)
    assert np.isfinite(dist.ops.to_numpy(dist.log_prob(np.stack([BOUNDED.low, BOUNDED.high] * 3)[:5]))).all()


@pytest.mark.parametrize("seeded", [True, False])
def test_samples_follow_their_law(backend, seeded):
    rng, count = np.random.default_rng(0) if seeded else None, 20_000

    def draw(space, inputs, name=None):
        dist = make(space, np.tile(inputs, (count, 1)), backend, name)
        return dist.ops.to_numpy(dist.sample(rng)).ravel()

    # Each bound is over six standard errors wide, since a framework's own draws are not seeded here.
    assert_allclose(np.bincount(draw(THREE, np.log([0.2, 0.5, 0.3]))) / count, [0.2, 0.5, 0.3], atol=0.025)
    assert abs(draw(spaces.MultiBinary(1), [np.log(3)]).mean() - 0.75) < 0.02
    unit = spaces.Box(0, 1, (1,))
    assert scipy.stats.kstest(draw(unit, [1, np.log(2)]), scipy.stats.norm(1, 2).cdf).statistic < 0.025
    beta = scipy.stats.beta(*(1 + np.logaddexp(0, [-3, 2])))
    assert scipy.stats.kstest(draw(unit, [-3, 2], "beta"), beta.cdf).statistic < 0.025


def test_spaces_with_a_start_a_shape_and_nesting(backend):
    dist = make(spaces.Discrete(3, start=-1), [[5, 0, 0]], backend)
    close(dist, dist.mode(), [-1])
    dist = make(spaces.MultiBinary([3, 2]), np.zeros((1, 6)), backend)
    assert tuple(dist.sample().shape) == (1, 3, 2)
    close(dist, dist.log_prob(dist.sample()), [-4.15888])
    dist = make(
        spaces.Tuple([spaces.Tuple([spaces.Discrete(1), spaces.Discrete(2)]), THREE]),
        np.zeros((1, 6)),
        backend,
    )
    (first, _), _ = actions = dist.sample()
    close(dist, first, [0])
    close(dist, dist.log_prob(actions), [-1.79176])


def test_squashed_gaussian_far_out_and_on_its_bounds(backend):
    dist = make(spaces.Box(-1, 1, (1,)), [[12, 0]], backend, "squashed_gaussian", "float32")
    close(dist, dist.sample_and_log_prob(noise=np.zeros((1, 1)))[1], [21.69477])
    dist = make(spaces.Box(-2, 2, (1,)), [[0, 0]], backend, "squashed_gaussian", "float32")
    close(dist, dist.log_prob([[1.0]]), [-1.47527])
    assert np.isfinite(dist.ops.to_numpy(dist.log_prob([[2.0]]))).all()


def test_the_log_std_is_bounded_and_a_free_one_follows_the_means(backend):
    dist = make(spaces.Box(-1, 1, (1,)), [[0, 50]], backend, {"type": "gaussian", "max_log_std": 1})
    close(dist, dist.entropy(), [scipy.stats.norm(0, np.e).entropy()])
    model = twinrl.build(
        {"head": {"distribution": {"type": "gaussian", "log_std_init": -1}}}, VECTOR, VECTOR, backend
    )
    assert_array_equal(twinrl.predict(model, normal(2, 4))["dist_inputs"][:, 4:], -1)


def test_deterministic(backend):
    dist = make(VECTOR, [[1, 2, 3, 4]], backend, "deterministic")
    close(dist, dist.sample(np.random.default_rng(0)), [[1, 2, 3, 4]])
    close(dist, dist.log_prob(dist.mode()) + dist.entropy() + dist.kl(dist), [0])
    assert dist.ops.to_numpy(dist.log_prob([[1, 2, 3, 5]])) == dist.ops.lowest


def test_a_masked_categorical(backend):
    dist = make(THREE, [[1, 2, 3]] * 3, backend, action_mask=[[1, 0, 1]] * 3)
    close(dist, dist.ops.exp(dist.log_prob([0, 1, 2])), [0.11920, 0, 0.88080])
    close(dist, dist.entropy(), [0.36533] * 3)
    close(dist, dist.kl(dist), [0] * 3)
    dist = make(
        spaces.Discrete(992), 30 * normal(50, 992), backend, action_mask=np.tile(np.arange(992) == 7, (50, 1))
    )
    close(dist, dist.sample(), [7] * 50)
    close(dist, dist.entropy(), [0] * 50)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_masks_leave_gradients_finite_even_in_a_row_with_no_action(framework, dtype):
    model = build({}, backend=framework, dtype=dtype)
    twinrl.set_weights(model, {"head.policy.output.bias": [21, 22, 23]}, only=["head.policy.output.bias"])

    def loss(model):
        dist = twinrl.distribution(model, model(normal(2, 4), action_mask=[[1, 0, 1], [0, 0, 0]]))
        return 8 * (dist.entropy() + dist.log_prob([0, 0]) + dist.kl(dist))

    found = gradients(model, loss)
    assert all(np.isfinite(gradient).all() for gradient in found.values())
    assert found["head.policy.output.bias"][1] == 0 != found["head.policy.output.bias"][0]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda dist: dist.sample(), "row 1 masks every action"),
        (lambda dist: dist.mode(), "row 1 masks every action"),
        (lambda dist: dist.log_prob([0, 3]), "action: row 1 holds 3"),
        (lambda dist: dist.log_prob([[0], [1]]), r"expected the shape \(2,\)"),
        (lambda dist: dist.kl(3), "another result of twinrl.distribution"),
    ],
)
def test_wrong_uses(backend, use, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        use(make(THREE, np.zeros((2, 3)), backend, action_mask=[[1, 1, 1], [0, 0, 0]]))


def test_the_full_covariance_example_matches_scipy(backend):
    x = normal(1, 20)
    dist, raw = make(BOUNDED, x, backend, "full_gaussian"), x[0, 4:].reshape(4, 4)
    lower = np.tril(raw, -1) + np.diag(np.logaddexp(0, np.diag(raw)) + 1e-3)
    oracle, z = scipy.stats.multivariate_normal(x[0, :4], lower @ lower.T), normal(1, 4, seed=1)
    actions, log_prob = dist.sample_and_log_prob(noise=z)
    close(dist, actions, (x[0, :4] + lower @ z[0]).reshape(1, 2, 2))
    close(dist, log_prob, [oracle.logpdf(x[0, :4] + lower @ z[0])])
    close(dist, dist.entropy(), [oracle.entropy()])


def test_the_autoregressive_example_sums_to_one_and_samples_as_it_scores(backend):
    space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=1)])
    model = build({"head": {"distribution": "chained"}}, action_space=space, backend=backend)
    every = np.array(list(itertools.product(range(2), range(1, 4))))
    dist = twinrl.distribution(model, model(np.ones((6, 4))))
    chances = np.exp(dist.ops.to_numpy(dist.log_prob(tuple(every.T))))
    assert_allclose(chances.sum(), 1)
    first, second = twinrl.Policy(model).step(np.ones((20_000, 4))).action
    assert_allclose(np.bincount(3 * first + second - 1) / 20_000, chances, atol=0.015)
    with pytest.raises(twinrl.TwinRLError, match="names no `masked_parameter`"):
        model(np.ones((1, 4)), action_mask=np.ones((1, 5)))

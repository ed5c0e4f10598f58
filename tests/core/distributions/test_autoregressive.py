"""The `autoregressive` distribution, and masks that depend on an earlier choice."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from scipy.stats import norm

import twinrl
from tests.models import RAW, THREE, VECTOR, build, call, normal
from tests.parity.catalogue_heads import ENTRIES

TWO = spaces.Discrete(2)
BITS = spaces.MultiBinary
IN_TURN = {"distribution": "autoregressive"}
PAIR = spaces.Dict(job=THREE, machine=TWO)


def masked_model(mask, actions=PAIR, backend="numpy", **distribution):
    spec = {"mask_key": "legal", "head": {"distribution": {"type": "autoregressive", **distribution}}}
    return build(spec, spaces.Dict(legal=mask, state=VECTOR), actions, backend)


def repeated(obs, rows):
    if isinstance(obs, dict):
        return {key: repeated(x, rows) for key, x in obs.items()}
    return np.repeat(np.asarray(obs)[None], rows, axis=0)


def chances(model, obs, actions, **arguments):
    """The probability of each row of `actions`, for one observation."""
    rows = len(next(iter(actions.values())))
    outputs = model(repeated(obs, rows), **{key: repeated(x, rows) for key, x in arguments.items()})
    dist = twinrl.distribution(model, outputs)
    with np.errstate(over="ignore"):
        return np.exp(dist.ops.to_numpy(dist.log_prob(actions)))


def every(**choices):
    combinations = list(itertools.product(*choices.values()))
    return {
        name: np.array(column) for name, column in zip(choices, zip(*combinations, strict=True), strict=True)
    }


def test_the_log_probability_is_that_of_the_chain_worked_by_hand(backend):
    actions = spaces.Tuple([spaces.Box(0, 10, (1,)), spaces.Discrete(3, start=1)])
    head = {"type": "policy", "distribution": {"type": "autoregressive", "context": 2, "hidden": [3]}}
    model = build({"encoder": RAW, "head": head}, action_space=actions, backend=backend)
    weights, obs = twinrl.get_weights(model), normal(2, 4)

    def dense(name, x):
        return x @ weights[f"head.{name}.kernel"] + weights[f"head.{name}.bias"]

    amount, choice = np.array([[2.5], [12.0]]), np.array([3, 1])
    first = norm.logpdf(amount, dense("policy.0.mean", obs), np.exp(weights["head.policy.0.log_std"]))[:, 0]
    # The later part knows the amount as the environment gets it, between -1 and 1.
    known = np.hstack([dense("policy.context", obs), [[-0.5], [1.0]]])
    shift = dense("distribution.1.shift.output", np.tanh(dense("distribution.1.shift.hidden.0", known)))
    second = log_softmax(dense("policy.1.logits", obs) + shift, axis=1)[[0, 1], choice - 1]

    dist = twinrl.distribution(model, model(obs))
    assert_allclose(dist.ops.to_numpy(dist.log_prob((amount, choice))), first + second)


def test_it_samples_as_it_scores_and_only_what_the_table_allows(backend):
    model = masked_model(spaces.Dict(job=BITS(3), machine=BITS([3, 2])), backend=backend)
    obs = {"state": np.ones(4), "legal": {"job": [1, 1, 1], "machine": [[1, 1], [0, 0], [0, 1]]}}
    found = chances(model, obs, every(job=range(3), machine=range(2)))
    assert_array_equal(found > 0, [1, 1, 0, 0, 0, 1])
    assert_allclose(found.sum(), 1)

    decision = twinrl.Policy(model).step(repeated(obs, 20_000))
    drawn = 2 * decision.action["job"] + decision.action["machine"]
    assert_allclose(np.bincount(drawn) / 20_000, found, atol=0.015)
    assert_allclose(np.exp(decision.log_prob), found[drawn])


def test_a_choice_that_leads_to_a_dead_end_is_masked_whichever_mask_makes_it_one():
    actions = spaces.Dict(a=BITS(1), b=spaces.Discrete(2, start=5), c=THREE)
    mask = spaces.Dict(a=spaces.Dict(b=BITS([2, 2])), b=BITS([3, 2]), c=BITS(3))
    model, everything = masked_model(mask, actions), every(a=[[0], [1]], b=[5, 6], c=range(3))
    rng = np.random.default_rng(0)
    for _ in range(40):
        of_a, of_b, of_c, passed = (rng.random(shape) < 0.75 for shape in [(2, 2), (3, 2), 3, 7])
        a, b, c = everything["a"][:, 0], everything["b"] - 5, everything["c"]
        legal = of_a[b, a] & of_b[c, b] & of_c[c] & passed[a] & passed[2 + b] & passed[4 + c]
        obs = {"state": np.ones(4), "legal": {"a": {"b": of_a}, "b": of_b, "c": of_c}}
        if not legal.any():
            with pytest.raises(twinrl.TwinRLError, match="masks every action"):
                twinrl.Policy(model).act(obs, action_mask=passed)
            continue
        found = chances(model, obs, everything, action_mask=passed)
        assert_array_equal(found > 0, legal)
        assert_allclose(found.sum(), 1)
        returned = call(model, repeated(obs, 1), action_mask=passed[None])["action_mask"][0]
        assert set(np.flatnonzero(returned)) == {*a[legal], *(2 + b[legal]), *(4 + c[legal])}


def test_the_best_action_is_the_likeliest_choice_at_each_turn():
    model = build(
        {"head": {"distribution": {"type": "autoregressive", "order": "machine"}}}, action_space=PAIR
    )
    for obs in normal(10, 4):
        joint = chances(model, obs, every(job=range(3), machine=range(2))).reshape(3, 2)
        machine = joint.sum(axis=0).argmax()
        best = {"job": joint[:, machine].argmax(), "machine": machine}
        assert twinrl.Policy(model).act(obs, deterministic=True) == best


def shop(rng, jobs, tools):
    legal = {"job": np.ones(3), "tool": np.array([[1, 1], [0, 1], [1, 1]]), "on": np.ones((2, 4))}
    return {"jobs": rng.normal(size=(jobs, 4)), "tools": np.array(tools), "legal": legal, "state": np.ones(4)}


def test_the_order_of_the_candidates_does_not_matter_to_any_later_part():
    model, obs = build(*ENTRIES["autoregressive"]), shop(np.random.default_rng(0), 3, [3, 0])
    actions = every(job=range(3), tool=range(2), on=[[0, 1]], force=[[1.0, 2.0]])

    def densities(obs, actions):
        lengths = {name: {"values": obs[name], "length": len(obs[name])} for name in ("jobs", "tools")}
        return chances(model, obs | lengths, actions)

    jobs, tools = np.array([2, 0, 1]), np.array([1, 0])
    legal = obs["legal"] | {"tool": obs["legal"]["tool"][jobs][:, tools]}
    shuffled = obs | {"jobs": obs["jobs"][jobs], "tools": obs["tools"][tools], "legal": legal}
    same_actions = actions | {"job": jobs[actions["job"]], "tool": tools[actions["tool"]]}
    assert np.count_nonzero(densities(obs, actions)) == 5
    assert_allclose(densities(shuffled, actions), densities(obs, same_actions))


def test_no_part_points_at_padding_nor_at_a_job_that_only_a_missing_tool_can_do():
    policy, obs = twinrl.Policy(build(*ENTRIES["autoregressive"])), shop(np.random.default_rng(0), 2, [3])
    assert {(int(action["job"]), int(action["tool"])) for action in map(policy.act, [obs] * 30)} == {(0, 0)}


def test_it_may_cover_one_part_of_the_action_and_gives_each_box_its_distribution():
    actions = spaces.Dict(arm=spaces.Dict(a=VECTOR, b=VECTOR, c=THREE), gear=TWO)
    arm = {"type": "autoregressive", "parts": {"a": "beta"}}
    model = build(
        {"head": {"distribution": {"arm": arm}, "box_distribution": "squashed_gaussian"}}, VECTOR, actions
    )
    parts = model.spec.to_dict()["head"]["distribution"]["arm"]["parts"]
    assert [part["type"] for part in parts.values()] == ["beta", "squashed_gaussian", "categorical"]
    assert twinrl.Policy(model).act(np.ones(4), action_mask=[0, 0, 1, 1, 0])["arm"]["c"] == 2


def test_a_policy_acts_with_the_present_weights_as_a_batch_does(backend):
    model, obs = (
        build({"head": IN_TURN}, action_space=spaces.Tuple([THREE, VECTOR]), backend=backend),
        normal(4),
    )
    policy = twinrl.Policy(model)
    for factor in (1, -1):
        twinrl.set_weights(model, {name: factor * x for name, x in twinrl.get_weights(model).items()})
        choices, amounts = policy.step(obs[None], deterministic=True).action
        choice, amount = policy.act(obs, deterministic=True)
        assert choice == choices[0]
        assert_allclose(amount, amounts[0])


def test_a_saved_model_acts_alike(tmp_path):
    model, obs = build(*ENTRIES["autoregressive"]), shop(np.random.default_rng(0), 3, [1, 2])
    twinrl.save(model, tmp_path / "model")
    loaded = twinrl.load(tmp_path / "model", "numpy")
    np.testing.assert_equal(twinrl.Policy(loaded).act(obs), twinrl.Policy(model).act(obs))


@pytest.mark.parametrize(
    ("head", "actions", "message"),
    [
        (IN_TURN, THREE, "autoregressive needs a Dict or Tuple"),
        (IN_TURN, spaces.Tuple([THREE]), "two parts or more"),
        ({**IN_TURN, "output_layer": False}, PAIR, "needs an output layer"),
        ({"distribution": {"type": "autoregressive", "order": ["jb"]}}, PAIR, r"order\[0\].*no part 'jb'"),
        ({"distribution": {"type": "autoregressive", "order": ["job", "job"]}}, PAIR, "listed twice"),
        ({"distribution": {"type": "autoregressive", "hidden": []}}, PAIR, "hidden"),
        (
            {"distribution": {"type": "autoregressive", "parts": "autoregressive"}},
            PAIR,
            "spans all of action",
        ),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(head, actions, message):
    with pytest.raises(twinrl.SpecError, match=message):
        build({"head": head}, action_space=actions)


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (
            {"job": BITS(3), "machine": BITS([3, 2])},
            {"order": "machine"},
            "action.job, so that must come before",
        ),
        ({"job": BITS([2, 3]), "machine": BITS([3, 2])}, {}, "in a circle"),
        ({"job": BITS(3), "machine": BITS([4, 2])}, {}, "holds 8 flags, for 2 choices"),
        ({"machine": BITS([3, 2])}, {}, "nested as the action space is.*'job'"),
        (
            {"job": BITS(3), "machine": spaces.Dict(task=BITS([3, 2]))},
            {},
            "'task', which is no other Discrete",
        ),
        ({"job": BITS(3), "machine": spaces.Dict(job=BITS([2, 3]))}, {}, r"needs the shape \(3, 2\)"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(mask, options, message):
    with pytest.raises(twinrl.SpecError, match=message):
        masked_model(spaces.Dict(mask), **options)


def test_a_table_that_fits_two_parts_must_name_one():
    mask = spaces.Tuple([BITS(3), BITS(3), BITS([3, 2])])
    with pytest.raises(twinrl.SpecError, match="3 rows, which fit 0 and 1"):
        masked_model(mask, spaces.Tuple([THREE, THREE, TWO]))


def test_a_table_is_refused_for_parts_that_are_chosen_independently():
    space = spaces.Dict(legal=spaces.Dict(job=BITS(3), machine=BITS([3, 2])), state=VECTOR)
    with pytest.raises(twinrl.SpecError, match=r"head.distribution: .*Use autoregressive"):
        build({"mask_key": "legal"}, space, PAIR)

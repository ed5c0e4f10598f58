"""Seeded random specs over random spaces, drawing on every feature together."""

import numpy as np
from gymnasium import spaces
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import twinrl
from tests.parity.catalogue import ITEMS
from twinrl.core.graph.activations import ACTIVATIONS
from twinrl.core.spaces.layout import Layout
from twinrl.parity.samples import sample_call
from twinrl.testing import assert_parity

sizes, flags = st.integers(2, 5), st.booleans()
hidden = st.lists(sizes, max_size=2)
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
discrete = st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2))
multi = st.sampled_from([[2, 3], [[2], [2]], [3]]).map(
    lambda n: spaces.MultiDiscrete(n, start=np.ones_like(n))
)
binary = st.sampled_from([2, [2, 2]]).map(spaces.MultiBinary)
bounded = shapes.map(lambda shape: spaces.Box(-2, 3, shape))
boxes = st.builds(
    spaces.Box, st.just(0), st.just(3), shapes, st.sampled_from([np.float64, np.int16, np.uint8])
)
images = st.sampled_from([(5, 6, 2), (2, 6, 6)]).map(lambda shape: spaces.Box(0, 255, shape, np.uint8))


def nested(leaves):
    def containers(inner):
        keyed = st.dictionaries(st.sampled_from(["a", "type", "é b/c", "x.y"]), inner, min_size=1, max_size=2)
        return keyed.map(spaces.Dict) | st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)

    return st.recursive(leaves, containers, max_leaves=3)


layers = st.one_of(
    st.fixed_dictionaries(
        {"type": st.just("dense"), "units": sizes, "activation": st.sampled_from(list(ACTIVATIONS))}
    ),
    st.sampled_from(["batch_norm", "dropout", "gain", {"type": "residual", "layers": ["gain"]}]),
)
stacks = st.lists(layers, max_size=3).map(
    lambda some: {"type": "stack", "layers": [{"type": "dense", "units": 4}, *some]}
)
history = {
    "size": st.just(4),
    "layers": st.integers(1, 2),
    "prev_actions": st.integers(0, 3),
    "prev_rewards": st.integers(0, 2),
}
memories = st.one_of(
    st.none(),
    st.fixed_dictionaries({"type": st.sampled_from(["lstm", "gru"]), **history}),
    st.fixed_dictionaries(
        {"type": st.just("gtrxl"), "heads": st.integers(1, 2), "window": st.integers(1, 4), **history}
    ),
)


@st.composite
def problems(draw):
    observation = {"seen": draw(nested(discrete | multi | binary | boxes | images))}
    inputs = {"seen": draw(stacks | st.just("two_paths"))} if draw(flags) else {}
    if draw(flags):
        observation["set"] = ITEMS
        pool = draw(st.sampled_from(["mean", "sum", "max"]))
        inputs["set"] = {"type": "set", "max_length": 3, "pool": pool, "element": draw(stacks)}
    kind = draw(st.sampled_from(["actor_critic", "policy", "q", "parametric_q"]))
    if kind in ("q", "parametric_q"):
        actions = draw(discrete | multi if kind == "q" else discrete)
        options = {
            "num_atoms": draw(st.sampled_from([1, 3])),
            **{key: draw(flags) for key in ("dueling", "noisy")},
        }
        if kind == "parametric_q":
            observation["items"] = ITEMS
            options |= {"candidates_key": "items", "candidate_encoder": draw(st.none() | stacks)}
    else:
        actions = draw(nested(discrete | multi | binary | bounded))
        options = {
            "box_distribution": draw(
                st.sampled_from(["gaussian", "squashed_gaussian", "beta", "full_gaussian"])
            )
        }
    route = st.fixed_dictionaries({"type": st.just(kind), "hidden": hidden}).map(lambda own: own | options)
    spec = {
        "encoder": {"type": "multi_input", "inputs": inputs, "hidden": draw(hidden)},
        "preprocessors": ["normalize"] * draw(flags),
        "memory": draw(memories),
        "head": draw(route),
    }
    if draw(flags):
        observation["task"] = spaces.Discrete(3, start=1)
        spec["head"] = {
            "type": "routed",
            "tag": {"key": "task"},
            "routes": {tag: draw(route) for tag in (1, 2, 3)},
        }
    if (kind == "actor_critic" or options.get("dueling")) and draw(flags):
        spec["value_tower"] = "separate"
    choices = sum(sum(field.counts) for field in Layout(actions, "action").fields)
    if choices and draw(flags):
        observation["legal"], spec["mask_key"] = spaces.MultiBinary(choices), "legal"
    return spec, spaces.Dict(observation), actions


@given(problems())
@settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
def test_random_specs_agree_act_and_round_trip(tmp_path, problem):
    model = twinrl.build(*problem, "numpy", dtype="float64")
    assert_parity(model)

    twinrl.save(model, tmp_path / "model")
    loaded = twinrl.load(tmp_path / "model", "numpy")
    assert loaded.spec == model.spec

    plan = model.plan
    values = plan.observations.flatten(sample_call(plan, np.random.default_rng(0), False)["obs"])
    one = plan.observations.nest([x[(0,) * (1 + plan.has_memory)] for x in values])
    assert model.action_space.contains(twinrl.Policy(loaded).act(one))

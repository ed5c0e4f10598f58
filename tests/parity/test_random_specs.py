"""Seeded random specs over random spaces, drawing on every feature together."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import twinrl
from tests.parity.catalogue import ITEMS, SERIES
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
    st.sampled_from(["rms_norm", "group_norm"]),
)
stacks = st.lists(layers, max_size=3).map(
    lambda some: {"type": "stack", "layers": [{"type": "dense", "units": 4}, *some]}
)
convolutions = st.fixed_dictionaries(
    {"type": st.just("conv1d"), "channels": sizes, "kernel": sizes, "stride": st.integers(1, 2)},
    optional={"padding": st.just("same")},
)
attentions = st.fixed_dictionaries({"heads": st.integers(1, 2), "layers": st.integers(1, 2)})
# Every one of these gets its own draws. Left to chance, some would be missed.
HEADS = [
    *({"type": "actor_critic", "box_distribution": name} for name in ("gaussian", "beta")),
    {"type": "actor_critic", "box_distribution": {"type": "squashed_gaussian", "bounds": [-1, 2]}},
    *({"type": "policy", "box_distribution": name} for name in ("full_gaussian", "squashed_deterministic")),
    {"type": "actor_critic", "candidates_key": "items"},
    {"type": "q", "num_atoms": 3},
    {"type": "q", "quantiles": 3},
    {"type": "parametric_q", "candidates_key": "items"},
    {"type": "critic", "ensemble": 2},
    {"type": "value"},
    {"type": "iqn", "samples": 2, "cosines": 3, "hidden": [3]},
]
aux_outputs = st.dictionaries(
    st.sampled_from(["depth", "trunk"]),
    st.sampled_from(["features", {"type": "dense", "size": 2, "hidden": [3]}]),
)
history = {
    "size": st.just(4),
    "layers": st.integers(1, 2),
    "prev_actions": st.integers(0, 3),
    "prev_rewards": st.integers(0, 2),
}
memories = st.one_of(
    st.none(),
    st.just({"type": "regularized", "size": 4, "prev_actions": 1}),
    st.fixed_dictionaries({"type": st.sampled_from(["lstm", "gru"]), **history}),
    st.fixed_dictionaries(
        {"type": st.just("gtrxl"), "heads": st.integers(1, 2), "window": st.integers(1, 4), **history}
    ),
)


@st.composite
def encoders(draw, observation):
    """A `multi_input`. The parts that it reads are added to `observation`."""
    observation["seen"] = draw(nested(discrete | multi | binary | boxes | images))
    inputs = {"seen": draw(stacks | st.just("two_paths"))} if draw(flags) else {}
    if draw(flags):
        observation["set"] = ITEMS
        pool = draw(st.sampled_from(["mean", "sum", "max"]))
        inputs["set"] = {"type": "set", "max_length": 3, "pool": pool, "element": draw(stacks)}
        if draw(flags):
            inputs["set"]["attention"] = draw(attentions)
            inputs["set"]["element"] = {"type": "mlp", "hidden": [4]}
    if draw(flags):
        observation["scan"] = SERIES
        inputs["scan"] = {
            "type": "stack",
            "layers": [draw(convolutions), *draw(st.lists(layers, max_size=1))],
        }
    encoder = {"type": "multi_input", "inputs": inputs, "hidden": draw(hidden)}
    if draw(flags):
        original = draw(st.sampled_from(sorted(observation)))
        observation["copy"] = observation[original]
        encoder["share"] = [[original, "copy"]]
    return encoder


@st.composite
def heads(draw, observation, head):
    """`head` with further options, and an action space that fits. Any candidates are added to `observation`."""
    actions = draw(nested(discrete | multi | binary | bounded))
    if head["type"] in ("q", "parametric_q", "iqn"):
        actions = draw(discrete | multi)
    if head["type"] in ("q", "parametric_q"):
        head = head | {key: draw(flags) for key in ("dueling", "noisy")}
    if head["type"] == "iqn":
        actions = draw(discrete)
    if "box_distribution" in head:
        actions = spaces.Tuple([actions, draw(bounded)])
    if "candidates_key" in head:
        observation["items"] = ITEMS
        actions = draw(discrete)
        head = head | {"candidate_encoder": draw(st.none() | stacks)}
    return head, actions


@st.composite
def problems(draw, head):
    observation = {}
    encoder = draw(encoders(observation))
    head, actions = draw(heads(observation, head))
    route = hidden.map(lambda sizes: {"hidden": sizes} | head)
    spec = {
        "encoder": encoder,
        "preprocessors": ["normalize"] * draw(flags),
        "memory": draw(memories),
        "head": draw(route),
        "aux": draw(aux_outputs),
    }
    if draw(flags):
        observation["task"] = spaces.Discrete(3, start=1)
        spec["head"] = {
            "type": "routed",
            "tag": {"key": "task"},
            "routes": {tag: draw(route) for tag in (1, 2, 3)},
        }
    if (head["type"] == "actor_critic" or head.get("dueling")) and draw(flags):
        own_tower = {"encoder": encoder | {"hidden": [3]}, "memory": draw(memories)}
        spec["value_tower"] = draw(st.sampled_from(["separate", own_tower]))
    if head["type"] in ("actor_critic", "policy", "critic", "value") and draw(flags):
        observation["secret"] = draw(bounded | discrete)
        spec["privileged"] = ["secret"]
    choices = sum(sum(field.counts) for field in Layout(actions, "action").fields)
    if choices and head["type"] not in ("critic", "value") and draw(flags):
        observation["legal"], spec["mask_key"] = spaces.MultiBinary(choices), "legal"
    return spec, spaces.Dict(observation), actions


def words_in(value):
    """Every key and name that a spec uses."""
    if isinstance(value, dict):
        return words_in([entry for entry in value.items() if entry[1]])
    if isinstance(value, list | tuple):
        return set().union(*map(words_in, value))
    return {value} if isinstance(value, str) else set()


@pytest.fixture(scope="module")
def chosen():
    """Of many drawn problems, those that between them use every word."""
    drawn = []

    @given(data=st.data())
    @settings(
        max_examples=12,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    def collect(head, data):
        drawn.append(data.draw(problems(head)))

    for head in HEADS:
        collect(head)
    chosen, unused = [], words_in([spec for spec, *_ in drawn])
    while unused:
        chosen.append(max(drawn, key=lambda problem: len(words_in(problem[0]) & unused)))
        unused -= words_in(chosen[-1][0])
    return chosen


@pytest.mark.slow
def test_the_specs_draw_on_every_feature(chosen):
    wanted = """
        conv1d rms_norm group_norm attention share lstm gru gtrxl regularized normalize mask_key routed
        actor_critic policy q parametric_q critic ensemble value iqn quantiles num_atoms dueling noisy candidates_key
        squashed_deterministic bounds privileged value_tower aux features
    """
    assert set(wanted.split()) <= words_in([spec for spec, *_ in chosen])


@pytest.mark.slow
def test_random_specs_agree_act_and_round_trip(tmp_path, chosen):
    for problem in chosen:
        print(problem)  # The last one that pytest shows is the one that failed.
        model = twinrl.build(*problem, "numpy", dtype="float64")
        assert_parity(model)

        twinrl.save(model, tmp_path / "model")
        loaded = twinrl.load(tmp_path / "model", "numpy")
        assert loaded.spec == model.spec

        plan = model.plan
        if plan.head is not None:
            values = plan.observations.flatten(sample_call(plan, np.random.default_rng(0), False)["obs"])
            one = plan.observations.nest([x[(0,) * (1 + plan.has_memory)] for x in values])
            assert model.action_space.contains(twinrl.Policy(loaded).act(one))

"""Privileged observations, and value towers of their own."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.core.heads.own_heads import TwoHot
from tests.models import IMAGE, RAW, THREE, VECTOR, build, call, normal
from tests.parity.catalogue_towers import ENTRIES, ROBOT, SMALL
from tests.training.cases import CURIOUS, PPO, SAC, noisy
from twinrl.core.errors import InputError
from twinrl.training.additions.curiosity import plan_curiosity
from twinrl.training.config.online import read_config
from twinrl.training.networks import plan_networks

EXAMPLE = Path(__file__).parents[3] / "examples/training/ppo-asymmetric.yaml"
PAIR = spaces.Box(-9, 9, (2,))
BODY = spaces.Dict(contacts=PAIR, joints=VECTOR)
HIDDEN = {"privileged": ["contacts"]}
GRU = {"type": "gru", "size": 3, "prev_actions": 1, "prev_rewards": 1}


def body(*batch_shape):
    return {"contacts": normal(*batch_shape, 2, seed=1), "joints": normal(*batch_shape, 4)}


def linear(model, name, *inputs):
    weights = twinrl.get_weights(model)
    return np.concatenate(inputs, -1) @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]


def test_only_the_value_reads_a_privileged_part(backend):
    model = build({"encoder": RAW, **HIDDEN}, BODY, backend=backend)
    obs = body(5)
    outputs = call(model, obs)
    assert_allclose(outputs["dist_inputs"], linear(model, "head.policy.output", obs["joints"]))
    assert_allclose(
        outputs["value"], linear(model, "head.value.output", obs["contacts"], obs["joints"])[:, 0]
    )
    with pytest.raises(InputError, match="contacts"):
        model({"joints": obs["joints"]})


def test_a_model_that_is_a_critic_reads_it():
    model = build({"head": {"type": "value", "hidden": []}, **HIDDEN}, BODY)
    obs = body(5)
    expected = linear(model, "head.value.output", obs["contacts"], obs["joints"])
    assert_allclose(call(model, obs)["value"], expected[:, 0])


@pytest.mark.parametrize("keys", [None, ["joints", "contacts"]])
def test_privileged_parts_have_statistics(keys):
    spec = {"preprocessors": [{"type": "normalize", "keys": keys}], "encoder": RAW, **HIDDEN}
    model = twinrl.build(spec, BODY, THREE, "numpy", dtype="float64")
    obs = body(20)
    twinrl.update_statistics(model, obs)
    contacts, joints = ((x - x.mean(0)) / x.std(0) for x in obs.values())
    outputs = call(model, obs)
    assert_allclose(outputs["dist_inputs"], linear(model, "head.policy.output", joints), atol=1e-6)
    assert_allclose(outputs["value"], linear(model, "head.value.output", contacts, joints)[:, 0], atol=1e-6)


class AddUp(twinrl.Preprocessor):
    def build(self, scope, space):
        def forward(call, obs):
            return call.ops.sum(call.ops.concat(list(obs.values())), 1, keepdims=True)

        return forward, spaces.Box(-99, 99, (1,))


def test_a_preprocessor_cannot_leak_a_privileged_part():
    model = build({"preprocessors": [AddUp], **HIDDEN}, BODY)
    obs = body(5)
    before = call(model, obs)
    after = call(model, obs | {"contacts": obs["contacts"] + 1})
    assert_array_equal(before["dist_inputs"], after["dist_inputs"])
    assert (before["value"] != after["value"]).all()


@pytest.mark.parametrize(
    "memories",
    [{}, {"memory": GRU}, {"memory": GRU, "value_tower": {"memory": None}}, {"value_tower": {"memory": GRU}}],
    ids=["neither", "both", "policy", "value"],
)
def test_acting_neither_needs_nor_reads_them(memories, backend):
    model = build({"encoder": SMALL, **HIDDEN, **memories}, BODY, PAIR, backend)
    obs = body(3)
    policy = twinrl.Policy(model)
    acted = np.stack([policy.act({"joints": row}, deterministic=True, reward=1.0) for row in obs["joints"]])

    if memories:
        previous = {"prev_action": np.roll(acted, 1, axis=0)[None], "prev_reward": np.ones((1, 3))}
        dist_inputs = call(model, {key: x[None] for key, x in obs.items()}, **previous)["dist_inputs"][0]
    else:
        dist_inputs = call(model, obs)["dist_inputs"]
    assert_allclose(acted, dist_inputs[:, :2], rtol=1e-5)

    unreadable = obs | {"contacts": np.full((3, 7), np.nan)}
    decision = policy.step(unreadable, twinrl.initial_state(model, 3), deterministic=True)
    assert_allclose(decision.action[0], acted[0], rtol=1e-5)
    assert not [key for key in decision.state if key.startswith("value_tower")]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "litert", "savedmodel", "torch"])
def test_an_export_is_the_policy_alone(format, tmp_path):
    spec, *model_spaces = ENTRIES["asymmetric"]
    spec = spec | {"memory": {"type": "regularized", "size": 4}}
    exported = twinrl.export(build(spec, *model_spaces, dtype="float32"), tmp_path / "policy", format)
    state = {"state_memory_h", "state_memory_age"}
    assert set(exported.inputs) == {"obs_joints", "obs_legal"} | state
    own = {"action", "probabilities", "dist_inputs", "depth", "trunk"}
    assert set(exported.outputs) == own | {f"next_{name}" for name in state}


@pytest.mark.slow
def test_an_export_leaves_out_every_output_of_a_users_value(tmp_path):
    model = build({"encoder": SMALL, "head": TwoHot, **HIDDEN}, BODY, dtype="float32")
    exported = twinrl.export(model, tmp_path / "policy.pt2", "torch")
    assert set(exported.outputs) == {"action", "probabilities", "dist_inputs"}


def test_evaluation_needs_no_privileged_part():
    model = build(HIDDEN, BODY)
    sensors_alone = noisy(spaces.Dict(joints=VECTOR), THREE)
    assert twinrl.evaluate(model, sensors_alone, episodes=1, max_steps=1).lengths == (1,)


def test_the_candidates_cannot_be_privileged():
    spec = {"head": {"candidates_key": "items"}, "privileged": ["items"]}
    with pytest.raises(twinrl.SpecError, match=r"privileged\[0\]: the policy needs obs\.items"):
        build(spec, spaces.Dict(items=spaces.Sequence(PAIR), joints=VECTOR))


@pytest.mark.parametrize("tower", [{}, {"memory": None}, {"encoder": RAW}])
def test_it_saves_and_pickles(tower, tmp_path):
    model = build({"encoder": SMALL, "memory": "gru", "value_tower": tower, **HIDDEN}, BODY)
    twinrl.save(model, tmp_path / "model")
    for copy in (twinrl.load(tmp_path / "model", backend="numpy"), pickle.loads(pickle.dumps(model))):
        assert copy.spec == model.spec
        assert_array_equal(call(copy, body(2, 3))["value"], call(model, body(2, 3))["value"])


def test_a_tower_as_written_keeps_its_meaning():
    for tower in ({"encoder": RAW}, {"memory": None}):
        written = twinrl.ModelSpec.read({"value_tower": tower}).to_dict()["value_tower"]
        assert written.keys() == tower.keys()


def test_a_tower_may_ignore_the_camera_and_pad_a_privileged_sequence():
    space = spaces.Tuple([IMAGE, spaces.Sequence(PAIR)])
    inputs = ["ignore", {"type": "set", "max_length": 3}]
    spec = {
        "encoder": SMALL,
        "privileged": 1,
        "value_tower": {"encoder": {"type": "multi_input", "inputs": inputs}},
    }
    model = build(spec, space)
    values = call(model, (np.stack([IMAGE.low, IMAGE.high]), [np.ones((2, 2))] * 2))["value"]
    assert_allclose(values[0], values[1])
    assert model.plan.critic_view.fields[-1].shape == (3, 2)
    assert twinrl.Policy(model).act((IMAGE.low, None)) in THREE


def test_a_dueling_head_takes_a_tower_of_its_own():
    head = {"type": "q", "dueling": True}
    model = build({"encoder": SMALL, "head": head, "value_tower": {"encoder": RAW}})
    obs = normal(5, 4)
    assert_allclose(call(model, obs)["q_values"].mean(1), linear(model, "head.value.output", obs)[:, 0])


class ReadsContacts(twinrl.Encoder):
    def build(self, scope, space):
        return lambda call, obs: obs["contacts"], space["contacts"].shape[0]


class AddsContacts(twinrl.Preprocessor):
    def build(self, scope, space):
        return lambda call, obs: obs["joints"] + obs["contacts"][:, :1], VECTOR


def naming_contacts(encoder):
    return {"encoder": {"type": "multi_input", "inputs": {"contacts": encoder}}, **HIDDEN}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"privileged": ["contact"]}, r"privileged\[0\]: .*contacts"),
        ({"privileged": ["contacts", "legal"], "mask_key": "legal"}, r"privileged\[1\]: .*action mask"),
        (
            {"head": {"type": "routed", "tag": {"key": "contacts", "index": 0}, "routes": [{}]}, **HIDDEN},
            r"privileged\[0\]: the policy needs obs\.contacts",
        ),
        (naming_contacts("mlp"), r"encoder\.inputs\.contacts: .*is privileged"),
        (naming_contacts("ignore"), r"privileged\[0\]: .*nothing would read it"),
        ({"encoder": ReadsContacts, **HIDDEN}, r"obs\.contacts is privileged"),
        ({"preprocessors": [AddsContacts], "mask_key": "legal", **HIDDEN}, r"obs\.contacts is privileged"),
        ({"privileged": ["contacts", "joints", "legal"]}, "nothing to see"),
        ({"head": {"type": "q", "dueling": True}, **HIDDEN}, "privileged: a Q head"),
        ({"head": "policy", "value_tower": {"encoder": RAW}}, "needs a head with a value"),
        ({"value_tower": {"encoder": {"type": "mlp", "hiden": []}}}, r"value_tower\.encoder: unknown key"),
        ({"value_tower": "own"}, "value_tower: expected 'shared' or 'separate'"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(twinrl.SpecError, match=message):
        twinrl.build(spec, ROBOT, THREE, "numpy")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "memories"),
    [(PPO | {"sequence_length": 4}, {"value_tower": {"memory": GRU}}), (SAC | {"curiosity": CURIOUS}, {})],
    ids=["ppo", "sac"],
)
def test_both_frameworks_train_alike(algorithm, memories):
    model = {"preprocessors": {"type": "normalize", "keys": ["contacts", "joints"]}, "encoder": SMALL}
    config = {
        "env": noisy(BODY, spaces.Box(-1, 1, (2,))),
        "model": model | HIDDEN | memories,
        "algorithm": algorithm,
    }
    config |= {"steps": 64, "dtype": "float64", "evaluation": {"episodes": 1, "max_steps": 5}}
    on_torch, on_tf = (
        twinrl.get_weights(twinrl.train(config, each, progress=False)) for each in ("torch", "tf")
    )
    assert on_torch["head.policy.output.bias"].any()
    assert all(count > 0 for name, count in on_torch.items() if name.endswith(".count"))
    for name, weight in on_torch.items():
        assert_allclose(on_tf[name], weight, atol=1e-7, err_msg=name)


def test_sacs_critics_see_them_and_curiosity_does_not():
    def fields(plans):
        return {field.name for plan in plans.values() for field in plan.observations.fields}

    algorithm = read_config({"env": "Pendulum-v1", "algorithm": SAC | {"curiosity": CURIOUS}}).algorithm
    plan = build({"head": "policy", **HIDDEN}, BODY, PAIR).plan
    assert {"obs.contacts", "obs.joints"} <= fields(plan_networks(algorithm, plan)["critic"].plans)
    assert fields(plan_curiosity(algorithm.curiosity, plan)["curiosity"].plans) == {"obs", "obs.joints"}


@pytest.mark.slow
def test_the_examples_export_plays_on_the_sensors_alone(tmp_path):
    model = twinrl.train(EXAMPLE, "torch", steps=30_000, progress=False)
    twinrl.export(model, tmp_path / "policy.onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    env = gym.make("GustyDocking-v0")
    total = 0.0
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        done = False
        while not done:
            (action,) = session.run(["action"], {"obs_sensors": obs["sensors"][None]})
            obs, reward, done, _, _ = env.step(action[0])
            total += reward
    assert total / 20 > 12  # Chance gets under 2, and the best policy about 17.

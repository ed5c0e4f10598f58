"""What a run fills in for candidates and for a mask with a table, and that it plays by that mask."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from examples.job_shop import JobShop
from tests.models import VECTOR
from tests.training.cases import PPO
from tests.training.toy_envs import Toy
from twinrl.core.heads.value_scale import is_proportional_to
from twinrl.core.model.spec import ModelSpec
from twinrl.training.additions.warm_start import only_serves_the_value
from twinrl.training.algorithm import choose_algorithm
from twinrl.training.setup.completing import default_spec, plan_model

FOUR = spaces.Discrete(4)
QUEUE = spaces.Dict(jobs=spaces.Sequence(VECTOR), state=VECTOR)
POINTER = {"candidates_key": "jobs"}


def planned(model, observations=QUEUE, actions=FOUR, algorithm="ppo", inherited=None, steps=1000):
    return plan_model(model, choose_algorithm(algorithm), observations, actions, inherited, steps)


def who_reads(plan):
    views = {"policy": plan.encoded, "value": plan.critic_view}
    return {name for name, view in views.items() if any(field.length for field in view.fields)}


@pytest.mark.parametrize(
    ("model", "readers"),
    [
        ({}, {"policy", "value"}),
        ({"encoder": {"type": "multi_input", "hidden": [8]}, "value_tower": "separate"}, {"policy", "value"}),
        ({"value_tower": {"encoder": "multi_input"}}, {"policy", "value"}),
        ({"encoder": "mlp"}, {"value"}),
        ({"encoder": "mlp", "value_tower": "shared"}, set()),
        ({"value_tower": {"encoder": "mlp"}}, set()),
        ({"encoder": {"type": "multi_input", "inputs": {"jobs": "ignore"}}}, set()),
    ],
)
def test_the_candidates_are_read_wherever_the_spec_leaves_that_open(model, readers):
    plan = planned({**model, "head": POINTER})
    assert who_reads(plan) == readers
    again = planned({}, inherited=dict(ModelSpec.read(plan.spec.to_dict())))
    assert again.spec.to_dict() == plan.spec.to_dict()


def test_nested_candidates_are_read_and_a_q_head_reads_them_too():
    head = {"type": "parametric_q", "candidates_key": "shop.jobs"}
    assert "policy" in who_reads(planned({"head": head}, spaces.Dict(shop=QUEUE), algorithm="dqn"))


def test_the_default_model_takes_a_candidates_key():
    model = default_spec(choose_algorithm("ppo"), {}, QUEUE, FOUR)
    encoder = model["encoder"].to_dict()
    assert who_reads(planned(model | {"encoder": encoder, "head": POINTER})) == {"policy", "value"}


def test_a_saved_model_and_one_for_a_log_stay_blind():
    saved = twinrl.build({"head": POINTER}, QUEUE, FOUR, "numpy").spec
    assert not who_reads(planned({}, inherited=dict(saved)))
    assert not who_reads(planned({"head": POINTER}, steps=None))


def test_a_warm_start_holds_the_attention_and_a_part_called_value():
    head = {"candidates": {"job": {**POINTER, "candidate_attention": {}}}, "distribution": "autoregressive"}
    plan = planned({"head": head}, actions=spaces.Dict(job=FOUR, value=VECTOR))
    places = {".".join(name.split(".")[:2]) for name in plan.parameters if only_serves_the_value(name)}
    assert places == {"head.value", "head.value_scale"}


def test_only_the_last_layer_of_the_value_follows_the_scale_of_values():
    head = {"candidates": {"job": {**POINTER, "candidate_attention": {}}}, "distribution": "autoregressive"}
    plan = planned({"head": head}, actions=spaces.Dict(job=FOUR, value=VECTOR))
    scaled = [name for name in plan.parameters if is_proportional_to(plan.spec.head, name)]
    assert scaled == ["head.value.output.kernel", "head.value.output.bias"]


class Dosing(Toy):
    """Each drug fits other vials, and has a best dose of its own."""

    action_space = spaces.Dict(
        dose=spaces.Box(100, 200, (1,)), drug=spaces.Discrete(2), vial=spaces.Discrete(3)
    )
    observation_space = spaces.Dict(
        cue=spaces.Discrete(2),
        action_mask=spaces.Dict(drug=spaces.MultiBinary(2), vial=spaces.MultiBinary([2, 3])),
    )

    def observe(self):
        self.fits = np.int8([[1, 0, self.cue], [0, 1, 1 - self.cue]])
        return {"cue": self.cue, "action_mask": {"drug": np.ones(2, np.int8), "vial": self.fits}}

    def reward(self, action):
        return -abs(action["dose"][0] - 120 - 60 * action["drug"])


@pytest.mark.parametrize(
    ("head", "dose"),
    [
        ({}, {"type": "squashed_gaussian", "log_std": "free"}),
        ({"distribution": "autoregressive"}, {"type": "squashed_gaussian", "log_std": "free"}),
        ({"box_distribution": "beta"}, {"type": "beta"}),
        ({"distribution": {"dose": "gaussian"}}, {"type": "gaussian", "rescale": True}),
    ],
)
def test_a_table_brings_autoregressive_and_its_boxes_get_the_usual_defaults(head, dose):
    plan = planned({"head": head}, Dosing.observation_space, Dosing.action_space)
    distribution = plan.spec.to_dict()["head"]["distribution"]
    assert distribution["type"] == "autoregressive"
    assert distribution["parts"]["dose"].items() >= dose.items()


@pytest.mark.parametrize("vector", [False, True])
def test_random_play_obeys_a_table(vector):
    env = (lambda: gym.vector.SyncVectorEnv([JobShop] * 3)) if vector else JobShop
    assert twinrl.evaluate("random", env, episodes=9).illegal_actions == 0  # The shop itself would raise.


def test_evaluation_counts_the_actions_that_go_against_a_table():
    model = twinrl.build({"mask_key": None}, Dosing.observation_space, Dosing.action_space, "numpy")
    weights = {name: 0 * x for name, x in twinrl.get_weights(model).items()}
    for drug, illegal in ((0, 0), (1, 5)):  # The vial is always the first.
        weights["head.policy.output.bias"][1:3] = np.eye(2)[drug]
        twinrl.set_weights(model, weights)
        assert twinrl.evaluate(model, Dosing, episodes=5).illegal_actions == illegal


@pytest.mark.slow
def test_ppo_learns_a_box_that_depends_on_an_earlier_choice():
    algorithm = {"type": "ppo", "rollout_steps": 32, "epochs": 4, "batch_size": 64, "entropy_weight": 0.3}
    model = {"head": {"distribution": {"type": "autoregressive", "order": "drug"}}}
    config = {"env": Dosing, "algorithm": algorithm, "model": model, "steps": 4096, "evaluation": False}
    model = twinrl.convert(twinrl.train(config, "torch"), "numpy")
    policy, (obs, _) = twinrl.Policy(model), Dosing().reset(seed=0)
    for drug, best in enumerate([120, 180]):
        only_this_drug = np.r_[np.eye(2)[drug], np.ones(3)]
        assert policy.act(obs, True, only_this_drug)["dose"] == pytest.approx(best, abs=10)


@pytest.mark.slow
def test_a_job_shop_trains_with_memory_resumes_and_is_held_against_random_play(framework, tmp_path, capsys):
    model = {"head": {"candidates": {"job": "jobs"}}, "memory": {"type": "gru", "size": 4, "prev_actions": 1}}
    config = {"env": "JobShop-v0", "algorithm": PPO | {"batch_size": 16}, "model": model, "steps": 32}
    twinrl.train(config | {"evaluation": {"episodes": 2}}, framework, tmp_path / "run", progress=True)
    assert "that of random play is" in "".join(capsys.readouterr())
    resumed = twinrl.train(resume=tmp_path / "run", steps=64)
    assert twinrl.evaluate(twinrl.convert(resumed, "numpy"), episodes=3).illegal_actions == 0

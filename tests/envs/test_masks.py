"""Masks from the method `action_masks()`, as sb3-contrib has them."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import twinrl
from tests.training.cases import DQN, PPO, SAC, SMALL, assert_same_run
from twinrl.training.runs import RunFolder, read_metrics


class Doors(gym.Env):
    """One of four doors is open at each of 20 steps, and the observation does not show which."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.open = 0, self.np_random.integers(4)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = float(action == self.open)
        self.time, self.open = self.time + 1, self.np_random.integers(4)
        return np.zeros(1, np.float32), reward, self.time == 20, False, {}


class MaskedDoors(Doors):
    def action_masks(self):
        assert self.time < 20, "a terminal state has no mask"
        return [door == self.open for door in range(4)]


def config(env, algorithm=PPO):
    settings = {"steps": 64, "evaluation": {"episodes": 1}}
    return {"env": env, "algorithm": algorithm, "model": {"encoder": SMALL}, **settings}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_run_takes_only_legal_actions_before_and_after_a_resume(algorithm, tmp_path):
    settings = config(lambda: gym.wrappers.TimeLimit(MaskedDoors(), 99), algorithm)
    twinrl.train(settings, "torch", tmp_path)
    twinrl.train(settings, resume=tmp_path, steps=96)
    twinrl.train(settings | {"env": MaskedDoors}, resume=tmp_path, steps=128)
    twinrl.train(resume=tmp_path, steps=160)
    metrics = read_metrics(tmp_path)
    assert_array_equal(metrics["reward"][1], 1)
    assert_array_equal(metrics["eval_return"][1], 20)


def test_a_run_that_began_without_the_methods_masks_goes_on_without_them(tmp_path):
    for name, later in (("plain", Doors), ("masked", MaskedDoors)):
        twinrl.train(config(Doors), "torch", tmp_path / name)
        twinrl.train(config(later), resume=tmp_path / name, steps=128)
    assert RunFolder.read_config(tmp_path / "masked")["env"]["masks"] is True
    assert_same_run(tmp_path / "plain", tmp_path / "masked")


def test_an_imported_maskable_agent_gets_its_masks(tmp_path):
    from sb3_contrib import MaskablePPO

    MaskablePPO("MlpPolicy", MaskedDoors(), seed=0, device="cpu").save(tmp_path / "agent.zip")
    model, _ = twinrl.import_sb3(tmp_path / "agent.zip", backend="numpy")
    result = twinrl.evaluate(model, MaskedDoors, episodes=2)
    assert (result.returns, result.illegal_actions) == ((20, 20), 0)
    with pytest.raises(twinrl.TwinRLError, match="trained with action masks, but the environment gives none"):
        twinrl.evaluate(model, Doors, episodes=1)


def test_illegal_actions_are_counted_when_the_masks_are_not_used():
    model = twinrl.build({}, Doors.observation_space, Doors.action_space, "numpy")
    result = twinrl.evaluate(model, {"factory": MaskedDoors, "masks": False}, episodes=1)
    assert result.illegal_actions == 20 - result.returns[0] > 0


def test_a_recording_has_the_methods_possible_actions(tmp_path):
    log = twinrl.offline.record(None, MaskedDoors, tmp_path / "log.jsonl", episodes=1)
    rows = [json.loads(line) for line in log.read_text().splitlines()][:-1]
    assert all(row["possible_actions"] == [row["action"]] and row["reward"] == 1 for row in rows)


def test_a_masked_model_that_is_given_no_masks_is_refused(tmp_path):
    model = twinrl.train(config(MaskedDoors), "torch", tmp_path / "run")
    for use in (
        lambda: twinrl.evaluate(model, Doors, episodes=1),
        lambda: twinrl.offline.record(model, Doors, tmp_path / "log.jsonl", episodes=1),
        lambda: twinrl.train(config(Doors), resume=tmp_path / "run", steps=128),
    ):
        with pytest.raises(
            twinrl.TwinRLError, match="trained with action masks, but the environment gives none"
        ):
            use()
    assert twinrl.evaluate(model, {"factory": Doors, "masks": False}, episodes=1).lengths == (20,)


class Switches(gym.Env):
    """Of three bits, one must be 0 and another 1. Which they are changes at each of 20 steps, unseen."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.MultiBinary(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.order = 0, self.np_random.permutation(3)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = float(action[self.order[0]] == 0 and action[self.order[1]] == 1)
        self.time, self.order = self.time + 1, self.np_random.permutation(3)
        return np.zeros(1, np.float32), reward, self.time == 20, False, {}

    def action_masks(self):
        flags = np.ones((3, 2), bool)
        flags[self.order[0], 1] = flags[self.order[1], 0] = False
        return flags.ravel()


@pytest.mark.slow
def test_a_run_takes_only_legal_bits(framework, tmp_path):
    twinrl.train(config(Switches), framework, tmp_path)
    metrics = read_metrics(tmp_path)
    assert_array_equal(metrics["reward"][1], 1)
    assert_array_equal(metrics["eval_return"][1], 20)


ROUTED = {"type": "routed", "tag": {}, "routes": [{"type": "q"}]}


@pytest.mark.parametrize(
    ("algorithm", "head"),
    [
        (PPO, {}),
        (DQN, {"type": "q", "noisy": True, "dueling": True, "num_atoms": 5, "v_min": 0, "v_max": 20}),
        (DQN, ROUTED),
        (SAC, {"type": "policy"}),
    ],
    ids=["ppo", "rainbow", "routed", "sac"],
)
def test_neither_a_warm_up_nor_a_warm_start_takes_a_masked_action(algorithm, head, tmp_path):
    settings = config(MaskedDoors, algorithm) | {"model": {"encoder": SMALL, "head": head}}
    twinrl.train(settings, "torch", tmp_path / "first")
    twinrl.train(
        settings | {"init": {"from": str(tmp_path / "first"), "warm_start": True}}, "torch", tmp_path / "warm"
    )
    for run in ("first", "warm"):
        assert_array_equal(read_metrics(tmp_path / run)["reward"][1], 1)


@pytest.mark.parametrize("algorithm", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_mask_that_allows_nothing_keeps_the_last_finished_update(algorithm, tmp_path):
    class Jammed(MaskedDoors):
        def action_masks(self):
            return np.logical_and(super().action_masks(), self.time != 18)

    with pytest.raises(twinrl.TwinRLError, match=r"step 36: .* masks every action"):
        twinrl.train(config(Jammed, algorithm), "torch", tmp_path)
    assert RunFolder.read_checkpoint(tmp_path).step == (32 if algorithm is PPO else 36)


def test_illegal_bits_are_counted():
    model = twinrl.build({}, Switches.observation_space, Switches.action_space, "numpy")
    result = twinrl.evaluate(model, {"factory": Switches, "masks": False}, episodes=1)
    assert result.illegal_actions == 20 - result.returns[0] > 0


def test_actions_against_a_mask_in_the_observation_are_counted():
    def shown():
        space = spaces.Dict(x=Doors.observation_space, action_mask=spaces.MultiBinary(4))
        doors = Doors()
        return gym.wrappers.TransformObservation(
            doors, lambda x: {"x": x, "action_mask": np.int8(np.arange(4) == doors.open)}, space
        )

    model = twinrl.build({"mask_key": None}, shown().observation_space, Doors.action_space, "numpy")
    result = twinrl.evaluate(model, shown, episodes=1)
    assert result.illegal_actions == 20 - result.returns[0] > 0


class Careless(twinrl.Distribution):
    """Always draws the first action."""

    masked_parameter = "logits"

    @classmethod
    def parameters(cls, space, options):
        return {"logits": (int(space.n),)}

    def draw(self, noise):
        return self.ops.argmax(0 * self.params["logits"])


class Unmaskable(Careless):
    masked_parameter = None


@pytest.mark.parametrize(
    ("distribution", "message"),
    [(Careless, "drew a masked action"), (Unmaskable, "names no `masked_parameter`")],
)
def test_a_distribution_that_would_take_masked_actions_is_refused(distribution, message, own_registries):
    twinrl.register_distribution("own", distribution)
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.train(config(MaskedDoors) | {"model": {"head": {"distribution": "own"}}}, "torch")


def test_the_method_can_be_chosen_over_a_mask_in_info():
    class Both(MaskedDoors):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"action_mask": np.ones(4)}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.ones(4)}

    model = twinrl.build({}, Doors.observation_space, Doors.action_space, "numpy")
    assert twinrl.evaluate(model, Both, episodes=1).returns < (20,)
    assert twinrl.evaluate(model, {"factory": Both, "masks": "method"}, episodes=1).returns == (20,)


def test_insisting_on_a_missing_method_is_refused():
    with pytest.raises(twinrl.TwinRLError, match=r"needs an environment with the method action_masks\(\)"):
        twinrl.train(config({"factory": Doors, "masks": "method"}), "torch")


BOARD, FLAGS = spaces.Box(-1, 1, (3,)), spaces.MultiBinary(4)


@pytest.mark.parametrize(
    ("parts", "key"),
    [
        ({"action_mask": FLAGS}, "action_mask"),
        ({"legalMoves": spaces.Box(0, 1, (2, 2))}, "legalMoves"),
        ({"agent": spaces.Dict(mask=FLAGS)}, "agent.mask"),
        ({"action_mask": FLAGS, "avail_actions": spaces.Box(-9, 9, (4, 2))}, "action_mask"),
        ({"entity_mask": spaces.MultiBinary(7), "mask": spaces.Box(0, 1, (8, 8)), "doors": FLAGS}, None),
    ],
)
def test_a_mask_inside_the_observation_is_found_by_its_name(parts, key):
    from twinrl.envs.masks import mask_key_of

    assert mask_key_of(spaces.Dict(board=BOARD, **parts), spaces.Discrete(4)) == key


@pytest.mark.parametrize(
    ("parts", "actions", "message"),
    [
        ({"action_mask": FLAGS}, spaces.Discrete(5), "a mask for these actions has 5 flags"),
        ({"mask": FLAGS}, spaces.MultiBinary(4), "8 flags, two for each bit"),
        ({"action_mask": FLAGS}, BOARD, "the action space has no Discrete"),
        ({"illegal_actions": FLAGS}, spaces.Discrete(4), "illegal_actions may be an action mask"),
        ({"mask": FLAGS, "legal": FLAGS}, spaces.Discrete(4), "several parts .* legal, mask"),
    ],
)
def test_a_doubtful_mask_inside_the_observation_is_refused(parts, actions, message):
    from twinrl.envs.masks import mask_key_of

    with pytest.raises(twinrl.TwinRLError, match=message):
        mask_key_of(spaces.Dict(board=BOARD, **parts), actions)


def test_a_policy_of_a_masked_model_needs_its_mask(tmp_path):
    twinrl.train(config(MaskedDoors), "torch", tmp_path)
    model, obs = twinrl.load(tmp_path, "numpy"), np.zeros(1)
    with pytest.raises(twinrl.TwinRLError, match="action_mask is needed"):
        twinrl.Policy(model).act(obs)
    with pytest.raises(twinrl.TwinRLError, match="action_mask is needed"):
        twinrl.Policy(model).step(obs[None])
    assert twinrl.Policy(model).act(obs, action_mask=[0, 0, 1, 0]) == 2
    assert twinrl.Policy(model, masks=False).act(obs) in Doors.action_space
    twinrl.offline.record(model, {"factory": Doors, "masks": False}, tmp_path / "log.jsonl", episodes=1)


def doors_that_show_their_mask():
    env = Doors()
    space = spaces.Dict(x=env.observation_space, action_mask=spaces.MultiBinary(4))
    return gym.wrappers.TransformObservation(
        env, lambda x: {"x": x, "action_mask": np.eye(4, dtype=np.int8)[env.open]}, space
    )


def test_a_wrapper_that_hides_the_mask_in_the_observation_is_refused():
    env = {"factory": doors_that_show_their_mask, "wrappers": ["FlattenObservation"]}
    with pytest.raises(twinrl.TwinRLError, match="FlattenObservation hides the action mask"):
        twinrl.train(config(env), "torch")
    twinrl.train(config(env | {"masks": False}), "torch")

"""How differently an exported file acts from its model: the actions that change, and the return of each."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from twinrl import backends
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.model.inputs import gather_one
from twinrl.core.model.serving import Runner, Serving
from twinrl.core.ops import Array
from twinrl.core.spaces.field import Field
from twinrl.envs.config import EnvConfig
from twinrl.envs.episodes import MAX_STEPS, EpisodeRunner, Timestep
from twinrl.envs.evaluation import evaluate
from twinrl.envs.making import make_env
from twinrl.envs.masks import mask_size_of
from twinrl.envs.saved import saved_env
from twinrl.interop.export.reference import as_inputs, join_rows, next_state, sample_inputs, sample_noise
from twinrl.models import convert
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.parity.comparing import Arrays
from twinrl.records.translating import translator

EPISODES = 10
_MADE_UP_STEPS = 100
"""The length of each episode of made-up observations."""
_CHANGE_THRESHOLD = 0.01
"""A continuous action counts as changed if a component moves by more than this share of its range."""
_WIDEST_RANGE = 1e30


class Behaviour(NamedTuple):
    """How a file acts beside its model. `Export` describes the fields."""

    changed_actions: float
    mean_action_change: float | None
    max_action_change: float | None
    env: str | None = None
    return_before: float | None = None
    return_after: float | None = None


def playable_env(model: BuiltModel, env: Any) -> EnvConfig:
    """Return the config of `env`, or with None of the model's own. Raise unless the model can act there."""
    evaluate(model, env, episodes=1, max_steps=1)
    return saved_env(backends.runtime(model).metadata, env)


def compare_behaviour(serving: Serving, model: BuiltModel, file: Runner, env: EnvConfig | None) -> Behaviour:
    """Give the file each observation that the model meets, and then let it play the same episodes alone.

    Args:
        serving: The function that the file computes.
        model: The model that it came from, in float32.
        file: The file, loaded in its runtime.
        env: Where to play. With None the observations are made up, and there are no returns.
    """
    if not serving.plan.native:
        model = convert(model, "numpy")  # It is the fastest on one row at a time.
    original = backends.runtime(model).compile(serving)
    shadowed = _Shadowed(serving, lambda inputs: original(dict(inputs)), file)
    with threadpool_limits(1):
        return _on_made_up_observations(shadowed) if env is None else _in_env(shadowed, file, model, env)


def _on_made_up_observations(shadowed: "_Shadowed") -> Behaviour:
    rng = np.random.default_rng(0)
    for _ in range(EPISODES):
        shadowed.reset()
        for _ in range(_MADE_UP_STEPS):
            shadowed.act(sample_inputs(shadowed.serving, rng, batch=1))
    return shadowed.behaviour()


def _in_env(shadowed: "_Shadowed", file: Runner, model: BuiltModel, env: EnvConfig) -> Behaviour:
    serving = shadowed.serving
    with make_env(env) as environment:
        takes_mask = any(port.key == "action_mask" for port in serving.inputs)
        environment.mask_size = mask_size_of(serving.plan) if takes_mask else 0
        runner = EpisodeRunner(environment, env)
        before = np.mean(list(_returns(runner, shadowed, model, "the model")))
        after = np.mean(list(_returns(runner, _Player(serving, file), model, "the exported file")))
    return shadowed.behaviour()._replace(env=env.name, return_before=float(before), return_after=float(after))


class _Player:
    """Runs a serving function on one row at a time, and carries its memory from step to step."""

    def __init__(self, serving: Serving, run: Runner) -> None:
        self.serving = serving
        self._run = run
        self._state: Arrays = {}

    def reset(self) -> None:
        self._state = {}

    def act(self, inputs: Arrays) -> Arrays:
        """Return each field of the action, `[1, ...]`, by the field's name. The state in `inputs` starts an episode."""
        outputs = self._run(inputs | self._state)
        self._state = next_state(outputs)
        return {key: np.array(outputs[name]) for key, name in self.serving.action_names.items()}


class _Shadowed(_Player):
    """A player that also notes what a second one, its shadow, would have done with the same inputs."""

    def __init__(self, serving: Serving, run: Runner, shadow: Runner) -> None:
        super().__init__(serving, run)
        self._shadow = _Player(serving, shadow)
        self._own_actions: list[Arrays] = []
        self._shadow_actions: list[Arrays] = []

    def reset(self) -> None:
        super().reset()
        self._shadow.reset()

    def act(self, inputs: Arrays) -> Arrays:
        self._own_actions.append(super().act(inputs))
        self._shadow_actions.append(self._shadow.act(inputs))
        return self._own_actions[-1]

    def behaviour(self) -> Behaviour:
        """Return how the shadow's actions have differed so far."""
        own = join_rows(self._own_actions)
        shadows = join_rows(self._shadow_actions)
        steps = len(self._own_actions)
        has_changed = np.zeros(steps, bool)
        continuous_changes = []
        for field in self.serving.plan.actions.fields:
            change = np.abs(own[field.name] - shadows[field.name]).reshape(steps, -1)
            has_changed |= (change > _threshold(field)).any(axis=1)
            if field.dtype.kind == "f":
                continuous_changes.append(change)
        if not continuous_changes:
            return Behaviour(float(has_changed.mean()), None, None)
        changes = np.concatenate(continuous_changes, axis=1)
        return Behaviour(float(has_changed.mean()), float(changes.mean()), float(changes.max()))


def _threshold(field: Field) -> Array:
    """Return `[size]`: how far each component may move and count as unchanged. An unbounded range counts as 1."""
    if field.dtype.kind != "f":
        return np.zeros(field.size)
    with np.errstate(over="ignore"):
        ranges = (field.high.astype(np.float64) - field.low).ravel()
    return _CHANGE_THRESHOLD * np.where(ranges < _WIDEST_RANGE, ranges, 1.0)


def _returns(runner: EpisodeRunner, player: _Player, model: BuiltModel, title: str) -> Iterator[float]:
    """Yield the return of each episode. The seeds are those of `evaluate`, and they seed the noise too."""
    for seed in range(EPISODES):
        with runner.locating_errors(f"{title}, in the episode with seed {seed}"):
            yield _play(runner, player, model, seed)


def _play(runner: EpisodeRunner, player: _Player, model: BuiltModel, seed: int) -> float:
    serving = player.serving
    plan = serving.plan
    rule = plan.acting_head().mask
    translate = translator(backends.runtime(model))
    rng = np.random.default_rng(seed)
    last_action: Arrays = {}

    def act(timestep: Timestep) -> Any:
        obs, mask = translate.one(timestep.obs, timestep.mask)
        given = gather_one(plan, NUMPY_OPS, obs) | sample_noise(serving, rng, batch=1) | last_action
        given["prev_reward"] = np.array([timestep.clipped_reward])
        if not rule.refusal:
            given["action_mask"] = np.ones((1, rule.size)) if mask is None else np.reshape(mask, (1, -1))
        last_action.update(player.act(as_inputs(serving, given, batch=1)))
        # A Discrete holds scalars; any other space of shape () holds arrays.
        fields = [(field, last_action[field.name].astype(field.dtype)) for field in plan.actions.fields]
        action = [x[0] if field.discrete else x[0, ...] for field, x in fields]
        return translate.action(plan.actions.nest(action), timestep.obs)

    player.reset()
    return sum(timestep.reward for timestep in runner.run(act, seed, MAX_STEPS))

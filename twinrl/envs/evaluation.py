"""Score a model, or random play, by the returns of whole episodes."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import ClipAction

from twinrl.backends import runtime
from twinrl.core.errors import InputError, InputTypeError, TwinRLError
from twinrl.core.execution.runtime import TAKES_MASK, BuiltModel, Runtime
from twinrl.core.model.plan import Plan
from twinrl.core.spaces.agents import agents_of
from twinrl.core.spaces.tree import Key, Space
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.core.specs.options import Count, NonNegative, Size
from twinrl.envs.blind_policy import BlindPolicy
from twinrl.envs.clipping import is_without_bounds, layers
from twinrl.envs.config import EnvConfig
from twinrl.envs.episode_metrics import mean_metrics
from twinrl.envs.episodes import MAX_STEPS
from twinrl.envs.group import EnvGroup
from twinrl.envs.making import Env, env_maker
from twinrl.envs.masks import mask_key_of
from twinrl.envs.saved import saved_env
from twinrl.envs.scoring import Batch, EpisodeScore, Player, Scorer
from twinrl.envs.seating import Table
from twinrl.envs.turns import Turns
from twinrl.envs.vector import VectorCopies
from twinrl.envs.vector_forms import VectorAsEnv, holds_one_task
from twinrl.envs.video import recording
from twinrl.policy import Policy
from twinrl.records.translating import translator

RANDOM: Final = "random"
_OPPONENTS_SEED = 1 << 40
"""Added to the seed, so that an opponent's draws are not the model's."""
_RATES = ("win_rate", "draw_rate", "loss_rate")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. `returns`, which are never clipped, and `lengths` have one entry per episode.

    With several agents a return is their mean; or against an opponent, the model's own.
    """

    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    illegal_actions: int
    """How many actions went against the environment's mask."""
    unfinished: int
    """How many episodes were stopped at `max_steps`."""
    metrics: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)
    """Means over the episodes: `success_rate` if they give `is_success`, and `info/KEY` for each of `info_keys`."""
    returns_by_agent: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict, hash=False)
    """Each of several agents' returns, by episode. Against an opponent, only those that the model earned."""
    win_rate: float | None = None
    """Against an opponent, the share of games in which the model's return was above every other agent's."""
    draw_rate: float | None = None
    loss_rate: float | None = None

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and their summary statistics, as `twinrl evaluate --json` prints them."""
        absent = [] if self.returns_by_agent else ["returns_by_agent"]
        absent += _RATES if self.win_rate is None else []
        return {
            "mean_return": self.mean_return,
            "std_return": float(np.std(self.returns)),
            "median_return": float(np.median(self.returns)),
            "mean_length": float(np.mean(self.lengths)),
            "episodes": len(self.returns),
            **{name: x for name, x in dataclasses.asdict(self).items() if name not in absent},
        }


@checked
def evaluate(
    model: BuiltModel | Literal["random"],
    env: Any = None,
    *,
    episodes: Size = 10,
    seed: Count = 0,
    deterministic: Flag | None = None,
    temperature: NonNegative | None = None,
    max_steps: Size | None = None,
    video: PathName | None = None,
    info_keys: Sequence[str] | str = (),
    opponent: BuiltModel | Literal["random"] | None = None,
) -> Evaluation:
    """Play whole episodes with a model, in an environment that is made for the purpose.

    Args:
        model: A model with a head, on any backend. Or `"random"`, for uniform actions among those that the masks
            allow.
        env: An id, a factory, a vector environment or a run config's `env`. Unless it names wrappers of its own, it
            is wrapped as in the model's training. Left out, it is the one that the model was trained in.
        episodes: How many episodes to play. If the copies of a vector environment may hold different tasks, it
            is rounded up so that each plays as many.
        seed: Episodes are seeded `seed`, `seed + 1`, and so on. It also seeds the drawing of actions.
        deterministic: Whether to take the best action. Left out, it is true unless a `temperature` is given.
        temperature: For a Q head: draw actions from a softmax of the Q-values at this temperature.
        max_steps: Stop an episode after this many steps. Left out, it is 30,000 or the registered time limit,
            whichever is more.
        video: Record the episodes to this `.mp4`, `.webm` or `.gif` file.
        info_keys: Keys of each episode's last `info` to average, beside any that the model's run chose.
        opponent: With several agents: `"random"` or another model, which plays all but one of them. The model
            takes each seat in turn, and `episodes` is rounded up so that it has each as often.

    Returns:
        Each episode's return and length.
    """
    if isinstance(model, str):
        _check_random_play(model, env, deterministic, temperature)
        model_runtime = None
        config = EnvConfig.of(env)
    else:
        model_runtime = runtime(model)
        deterministic = _is_deterministic(model_runtime.plan, deterministic, temperature)
        config = saved_env(model_runtime.metadata, env)
    more_keys = config.replace(info_keys=info_keys).info_keys
    config = config.replace(info_keys=tuple(dict.fromkeys((*config.info_keys, *more_keys))))

    with closing(env_maker(config, "rgb_array" if video else None)()) as made:
        arena = Arena(made, config, None if model_runtime is None else model_runtime.metadata.get(TAKES_MASK))
        make_policy = _maker_of(model, arena, seed, temperature)
        if opponent is not None:
            if not isinstance(made, Turns) or len(made.agents.names) < 2:
                raise InputError(f"opponent: needs several agents, and {config.name} has one.")
            if isinstance(opponent, str):
                _check_random_play(opponent, config, None, None)
            elif not runtime(opponent).plan.acting_head().are_q_values:
                temperature = None
            arena.make_opponent = _maker_of(opponent, arena, seed + _OPPONENTS_SEED, temperature)
            episodes += -episodes % len(made.agents.names)
        return arena.evaluate(make_policy, episodes, seed, max_steps, bool(deterministic), video)


def _maker_of(
    player: BuiltModel | str, arena: "Arena", seed: int, temperature: float | None
) -> Callable[[], Policy | BlindPolicy]:
    """Return a function that gives a fresh policy for a model or for random play, if that can act in the arena."""
    if isinstance(player, str):
        return functools.partial(arena.blind_policy, seed)
    _check_actions(runtime(player), arena.env, arena.config)
    return functools.partial(Policy, player, seed=seed, temperature=temperature, masks=False)


class Arena:
    """An environment in which policies are scored. Whoever has made it closes it.

    Args:
        env: From `env_maker(config)`.
        trained_with_masks: Whether the model that is to play was. None if there is no telling.

    Attributes:
        copies: Those that play.
        mask_key: Where a blind policy finds a mask in the observation.
        candidate_keys: Where it finds the candidates, as `Head.candidate_keys` gives them.
        time_limit: The one that the environment is registered with, or 0.
        make_opponent: With several agents: returns who plays all seats but one. None if the policy plays all.
    """

    make_opponent: Callable[[], Policy | BlindPolicy] | None = None

    def __init__(self, env: Env, config: EnvConfig, trained_with_masks: bool | None = None) -> None:
        self.env = env
        self.config = config
        self.copies = _copies_of(env, config, uses_method=trained_with_masks is not False)
        self.time_limit = (env.spec.max_episode_steps or 0) if env.spec else 0
        self.mask_key: Key | None = None
        self.candidate_keys: dict[Key, Key] = {}
        if config.masks:
            with contextlib.suppress(TwinRLError):
                self.mask_key = mask_key_of(env.observation_space, env.action_space)
        self._needs_masks = bool(trained_with_masks and config.masks)

    def blind_policy(self, seed: int, level: float | None = None) -> BlindPolicy:
        """Return a policy of random actions, or of constant ones; see `BlindPolicy`."""
        both_spaces = self.env.observation_space, self.env.action_space
        return BlindPolicy(*both_spaces, self.mask_key, seed, level, self.candidate_keys)

    def evaluate(
        self,
        make_policy: Callable[[], Policy | BlindPolicy],
        episodes: int,
        seed: int,
        max_steps: int | None = None,
        deterministic: bool = True,
        video: PathName | None = None,
        is_enough: Callable[[Sequence[EpisodeScore]], bool] = lambda scores: False,
    ) -> Evaluation:
        """As `twinrl.evaluate`. Fewer episodes are played if `is_enough` is true of those so far."""
        env, copies = self.env, self.copies
        steps = max_steps or max(MAX_STEPS, self.time_limit)
        steps *= env.turns_in_a_step if isinstance(env, Turns) else 1
        scorer = Scorer(copies, self.config, deterministic, self._needs_masks, steps)
        is_vector = isinstance(env, VectorAsEnv)
        tasks = copies.count if isinstance(env, VectorAsEnv) and not holds_one_task(env.vector) else 1

        def play(total: int, seeds_once: bool) -> list[EpisodeScore]:
            policy: Player = self._seated(make_policy())
            at_once = tasks if seeds_once or video else copies.count
            played: list[EpisodeScore] = []
            with recording(env, video) if video else contextlib.nullcontext(lambda: None) as add_frame:
                while (left := total - len(played)) > 0 and not (played and is_enough(played)):
                    rounds = left // tasks if seeds_once and is_vector else 1
                    batch = Batch(seed + len(played), min(at_once, left), seeds_once and bool(played), rounds)
                    played += scorer.score(policy, batch, add_frame)
            return played

        scores = play(math.ceil(episodes / tasks) * tasks, seeds_once=False)
        if len(scores) > tasks and scorer.must_go_on(seed, _only_repeat(scores, tasks)):
            scores = play(len(scores), seeds_once=True)
        return Evaluation(
            returns=tuple(score.episode_return for score in scores),
            lengths=tuple(score.length for score in scores),
            illegal_actions=sum(score.illegal_actions for score in scores),
            unfinished=sum(not score.finished for score in scores),
            metrics=mean_metrics(score.metrics for score in scores),
            **(_of_agents(scores, env.agents.names) if isinstance(env, Turns) else {}),
        )

    def _seated(self, policy: Policy | BlindPolicy) -> Player:
        if not isinstance(self.env, Turns):
            return policy
        opponent = None if self.make_opponent is None else self.make_opponent()
        return Table(self.env, policy, opponent, self.config.reward_clip or math.inf)


def _of_agents(scores: Sequence[EpisodeScore], names: Sequence[str]) -> dict[str, Any]:
    """Return the fields of an `Evaluation` that only several agents have."""
    by_agent = {
        name: tuple(score.by_agent[agent] for score in scores if score.seat in (None, agent))
        for agent, name in enumerate(names)
    }
    leads = [
        score.episode_return - max(np.delete(score.by_agent, score.seat))
        for score in scores
        if score.seat is not None
    ]
    rates = [float(np.mean(np.sign(leads) == sign)) if leads else None for sign in (1, 0, -1)]
    return {"returns_by_agent": by_agent, **dict(zip(_RATES, rates, strict=True))}


@contextlib.contextmanager
def closing(env: Env) -> Iterator[Env]:
    """Close `env` after the block. A failure to close must not hide the result, or an earlier error."""
    try:
        yield env
    finally:
        with contextlib.suppress(Exception):
            env.close()


def _check_random_play(name: str, env: Any, deterministic: bool | None, temperature: float | None) -> None:
    if name != RANDOM:
        raise InputTypeError(
            f"expected a model or {RANDOM!r}, got {name!r:.80}. Open a saved one with twinrl.load."
        )
    if env is None:
        raise InputError("random play has no environment of its own: give `env`.")
    if deterministic or temperature is not None:
        raise InputError("random play is neither deterministic nor has a temperature. Leave those out.")


def _copies_of(env: Env, config: EnvConfig, uses_method: bool) -> EnvGroup | VectorCopies:
    """Return the copies that play in `env`. `uses_method` says whether `action_masks()` may be called."""
    copies: EnvGroup | VectorCopies
    if isinstance(env, VectorAsEnv):
        copies = VectorCopies(env.vector, config.info_keys, seed=0)
    else:
        copies = EnvGroup(lambda: env, config.masks, config.info_keys, seed=0, numbers=[0])
    if not uses_method:
        masked = copies.env if isinstance(copies, VectorCopies) else copies.first_env
        masked.mask_size = 0
    return copies


def _only_repeat(scores: Sequence[EpisodeScore], tasks: int) -> bool:
    """Return whether all episodes of each task came out the same. The `tasks` take turns."""
    return all(score == scores[index % tasks] for index, score in enumerate(scores))


def _is_deterministic(plan: Plan, deterministic: bool | None, temperature: float | None) -> bool:
    """Fill in the default of `deterministic`, and refuse a value that contradicts the temperature."""
    if deterministic and temperature:
        raise InputError("a temperature draws actions, so it cannot be deterministic. Leave one of them out.")
    if deterministic is False and not temperature and plan.acting_head().are_q_values:
        raise InputError(
            "a Q head has no distribution of its own. To draw actions, give a temperature above 0."
        )
    return not temperature if deterministic is None else deterministic


def _check_actions(model: Runtime, env: Env, config: EnvConfig) -> None:
    agents, given = agents_of(model.plan.observation_space), agents_of(env.observation_space)
    if agents != given:
        same_names = agents and given and agents.names == given.names
        theirs = "gives them other spaces" if same_names else f"has {given or 'one agent'}"
        raise InputError(f"the model acts for {agents or 'one agent'}, but {config.name} {theirs}.")
    own, space = model.plan.action_space, env.action_space
    # A model may have been built on the space that a `ClipAction` shows. A vector's actions are always clipped.
    is_clipped = isinstance(env, VectorAsEnv) or any(isinstance(layer, ClipAction) for layer in layers(env))
    if (
        not _same_actions(own, space)
        and not (is_clipped and is_without_bounds(own, space))
        and not translator(model).answers_in(space)
    ):
        raise InputError(f"the model acts in {own}, but {config.name} takes actions in {space}.")


def _same_actions(own: Space, theirs: Space) -> bool:
    """Return whether two action spaces hold the same actions, whatever number types they declare."""
    if isinstance(own, spaces.Dict) and isinstance(theirs, spaces.Dict):
        return own.keys() == theirs.keys() and all(_same_actions(own[key], theirs[key]) for key in own.keys())  # noqa: SIM118
    if isinstance(own, spaces.Tuple) and isinstance(theirs, spaces.Tuple):
        return len(own) == len(theirs) and all(map(_same_actions, own, theirs))
    if own.shape != theirs.shape:
        return False
    if isinstance(own, spaces.Box) and isinstance(theirs, spaces.Box):
        return np.allclose(own.low, theirs.low) and np.allclose(own.high, theirs.high)
    choices = _choices(own)
    return choices is not None and choices == _choices(theirs)


def _choices(space: Space) -> tuple[Any, Any] | None:
    """Return each component's first choice and its number of choices, or None if `space` is not discrete."""
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.tolist(), space.nvec.tolist()
    if isinstance(space, spaces.Box) and space.dtype.kind == "i":
        return space.low.tolist(), (space.high.astype(object) - space.low + 1).tolist()
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 0).tolist(), np.full(space.shape, 2).tolist()
    return None

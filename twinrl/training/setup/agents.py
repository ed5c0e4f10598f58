"""What a run settles for an environment with several agents: the central critic, and self-play."""

from collections.abc import Sequence

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces import tree
from twinrl.core.spaces.agents import STATE, agents_of, without_state
from twinrl.core.spaces.tree import Space
from twinrl.envs.agent_rows import AgentRows
from twinrl.envs.evaluation import Arena, closing
from twinrl.envs.making import env_maker
from twinrl.envs.scoring import EpisodeScore
from twinrl.envs.stepping import Environments
from twinrl.training.config.online import RunConfig
from twinrl.training.experience.self_play import SelfPlay

_RANDOM_GAMES = 20
_MOST_RANDOM_STEPS = 10_000
_GAMES_OF_AN_EVALUATION = 100


def with_central_critic(spec: ModelSpec, observation_space: Space) -> tuple[ModelSpec, Space]:
    """Return the spec with the environment's state as a privileged part, and the space that the model reads.

    Nothing reads the state of a model with a Q head, or with `privileged: []`.
    """
    if agents_of(observation_space) is None or STATE not in dict(tree.children(observation_space) or ()):
        return spec, observation_space
    assert spec.head is not None
    if spec.head.kind() == "q" or ("privileged" in spec.model_fields_set and not spec.privileged):
        return spec, without_state(observation_space)
    return spec.replace(privileged=list(dict.fromkeys([*spec.privileged, STATE]))), observation_space


def settle_self_play(config: RunConfig, envs: Environments, plan: Plan) -> tuple[RunConfig, list[str]]:
    """Return the config with `self_play` and `evaluation.opponent` decided, and lines for the user."""
    wanted, evaluation = config.algorithm.self_play, config.evaluation
    players = 1 if envs.agents is None else len(envs.agents.names)
    if isinstance(wanted, SelfPlay) and players != 2:
        raise SpecError(f"algorithm.self_play: needs two agents, and {envs.config.name} has {players}.")
    if evaluation and evaluation.opponent and players == 1:
        raise SpecError(f"evaluation.opponent: needs several agents, and {envs.config.name} has one.")
    is_open = wanted == "auto" or bool(evaluation and "opponent" not in evaluation.model_fields_set)
    is_contest = players == 2 and (isinstance(wanted, SelfPlay) or (is_open and _is_zero_sum(envs, plan)))
    if wanted == "auto":
        wanted = SelfPlay() if is_contest and isinstance(envs, AgentRows) and envs.is_turn_based else False
    if wanted and plan.native:
        raise SpecError(
            f"algorithm.self_play: earlier selves play in NumPy, which cannot run {plan.native[0]}. "
            "Set self_play: false."
        )
    if evaluation and is_contest:  # The mean of the two returns is always 0, and tells no model from another.
        evaluation = evaluation.with_defaults(opponent="random", episodes=_GAMES_OF_AN_EVALUATION)
    notes = ["Self-play: half of the games are against an earlier self."] if wanted else []
    if evaluation and evaluation.opponent:
        notes.append("eval_return is the model's own, against random play.")
    return config.replace(algorithm=config.algorithm.replace(self_play=wanted), evaluation=evaluation), notes


def _is_zero_sum(envs: Environments, plan: Plan) -> bool:
    """Return whether the agents' returns cancel in each game of random play, and are not all 0."""

    def is_enough(scores: Sequence[EpisodeScore]) -> bool:
        is_long = sum(score.length for score in scores) >= _MOST_RANDOM_STEPS
        return is_long or not _cancel(scores[-1].by_agent)

    with closing(env_maker(envs.config)()) as env:
        arena = Arena(env, envs.config)
        arena.mask_key = plan.spec.mask_key
        result = arena.evaluate(
            lambda: arena.blind_policy(0), _RANDOM_GAMES, 0, _MOST_RANDOM_STEPS, is_enough=is_enough
        )
    games = np.transpose(list(result.returns_by_agent.values()))
    return bool(games.any()) and all(map(_cancel, games.tolist()))


def _cancel(returns: Sequence[float]) -> bool:
    return abs(sum(returns)) <= 1e-6 * sum(map(abs, returns))

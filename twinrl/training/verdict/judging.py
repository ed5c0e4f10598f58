"""Compare a finished run's return with that of random play, and put the result into words."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.learning.action_scale import is_continuous
from twinrl.envs.evaluation import Arena, closing
from twinrl.envs.making import env_maker
from twinrl.envs.opening import evaluates_apart, evaluation_env
from twinrl.envs.scoring import EpisodeScore
from twinrl.training.trainers.online import OnlineTrainer
from twinrl.training.verdict.causes import Cause, causes_in_model

_MOST_RANDOM_STEPS = 5000
_FEWEST_RANDOM_EPISODES = 5
_MOST_RANDOM_EPISODES = 100
_SAMPLED_STEPS = 512
_FEWEST_SAMPLED_STEPS = 16
_NO_UPDATES = "no updates"
_SHUFFLES = 4000
_CHANCE = 0.02
"""A run has learned if luck would put it as far ahead less often than this."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Each field is None if it could not be measured, or does not apply."""

    text: str
    learned: bool | None = None
    random_return: float | None = None
    first_return: float | None = None
    """That of the run's own first episodes, where those stand in for random play."""
    cause: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of `twinrl train --json`."""
        fields = dataclasses.asdict(self)
        return {"verdict": fields.pop("text"), **fields}


class _Comparison(NamedTuple):
    """`text` is a sentence without its end. `is_ahead` is None if there are too few episodes to tell."""

    text: str
    is_ahead: bool | None = None
    random: Sequence[float] = ()
    first: Sequence[float] = ()
    preface: Sequence[str] = ()


def judge(trainer: OnlineTrainer) -> Verdict | None:
    """Return how the run has done. It uses none of the run's generators or environments, and raises nothing.

    A worker but the first gets None. So does a run that was stopped before its end, or is interrupted now.
    """
    if trainer.workers.rank > 0 or trainer.steps < trainer.config.steps:
        return None
    try:
        return _verdict(trainer)
    except KeyboardInterrupt:
        return None
    except Exception as error:
        return Verdict(f"How well it has learned could not be measured: {type(error).__name__}: {error}")


def _verdict(trainer: OnlineTrainer) -> Verdict:
    comparison = _compare(trainer)
    learned, cause = comparison.is_ahead, None
    lines = []
    if not trainer.state.updates and not (learned and trainer.config.init):
        learned, cause = False, _NO_UPDATES
        lines.append("It has learned nothing yet: the run ended before its learning_starts.")
    elif not learned:
        cause, advice = _explain(trainer, comparison)
        lines.append(advice)
    ending = {True: ": it has learned.", False: ": it is not clearly better.", None: "."}[learned]
    if cause == _NO_UPDATES:
        ending = "."
    text = "\n".join([*comparison.preface, comparison.text + ending, *lines])
    return Verdict(text, learned, _mean(comparison.random), _mean(comparison.first), cause)


def _compare(trainer: OnlineTrainer) -> _Comparison:
    config = trainer.config
    if config.evaluation is None:
        return _compare_with_start(trainer, "evaluation is off")
    if not evaluates_apart(config.env):
        return _compare_with_start(trainer, "the environment cannot be made again")
    head = trainer.plan.spec.head
    if head is not None and "action_mask" in head.output_names():
        return _compare_with_start(trainer, "only the model's head knows which actions are legal")
    try:
        random, idle = _blind_returns(trainer)
    except Exception as error:
        return _compare_with_start(trainer, f"it failed ({str(error).rstrip('.')})")

    if trainer.evaluated is None:  # The run had finished before it was resumed.
        trainer.evaluate()
    assert trainer.evaluated is not None
    own = trainer.evaluated.returns
    _, last = trainer.tally.first_and_last_returns()

    def beats(others: Sequence[float]) -> bool:
        """A few noisy episodes of evaluation can be borne out by the many of training."""
        return is_better(own, others) or (bool(np.mean(own) > np.mean(others)) and is_better(last, others))

    text = f"Its return is {np.mean(own):.5g}, and that of random play is {np.mean(random):.5g}"
    if beats(random) and idle and not beats(idle):
        return _Comparison(
            f"{text}, but holding each action at its middle gets {np.mean(idle):.5g}", False, random
        )
    return _Comparison(text, beats(random), random)


def _compare_with_start(trainer: OnlineTrainer, why: str) -> _Comparison:
    first, last = trainer.tally.first_and_last_returns()
    preface = [f"Random play was not measured, since {why}."]
    if min(len(first), len(last)) < _FEWEST_RANDOM_EPISODES:
        return _Comparison(
            "Too few of its episodes are known to compare the last with the first", preface=preface
        )
    text = f"Its last episodes return {np.mean(last):.5g}, and its own first {len(first)} returned {np.mean(first):.5g}"
    return _Comparison(text, is_better(last, first), first=first, preface=preface)


def _blind_returns(trainer: OnlineTrainer) -> tuple[Sequence[float], Sequence[float]]:
    """Return those of random play, and for continuous actions those of the middle action.

    An untrained model takes that action, and where effort costs, it is far better than random ones. Both play as
    the run's evaluation does, with the masks that the model has.
    """
    settings, spec = trainer.config.evaluation, trainer.plan.spec
    assert settings is not None and spec.head is not None
    config = evaluation_env(trainer.config.env)
    steps = min(_MOST_RANDOM_STEPS, trainer.steps // 4)

    def is_enough(scores: Sequence[EpisodeScore]) -> bool:
        return len(scores) >= _FEWEST_RANDOM_EPISODES and sum(score.length for score in scores) >= steps

    with closing(env_maker(config)()) as env:
        arena = Arena(env, config, trainer.collector.envs.masks is not None)
        arena.mask_key = spec.mask_key
        arena.candidate_keys = spec.head.candidate_keys()

        def play(level: float | None) -> Sequence[float]:
            policy = functools.partial(arena.blind_policy, settings.seed, level)
            return arena.evaluate(
                policy, _MOST_RANDOM_EPISODES, settings.seed, settings.max_steps, is_enough=is_enough
            ).returns

        return play(None), play(0.5) if is_continuous(trainer.plan.actions) else ()


def is_better(returns: Sequence[float], others: Sequence[float]) -> bool:
    """Return whether `returns` are higher than `others` by more than luck explains, by a permutation test.

    That needs no normal noise, and so also suits a few successes among many failures.
    """
    if not returns or np.mean(returns) <= np.mean(others):
        return False
    pooled = np.array([*returns, *others])
    shuffled = np.random.default_rng(0).permuted(np.tile(pooled, (_SHUFFLES, 1)), axis=1)
    rounding = 1e-9 * np.abs(pooled).max()
    as_high = shuffled[:, : len(returns)].mean(axis=1) >= np.mean(returns) - rounding
    return bool(as_high.mean() < _CHANCE)


def _explain(trainer: OnlineTrainer, comparison: _Comparison) -> tuple[str | None, str]:
    """Return the name of the likeliest cause, if one is found, and the line that tells the user."""
    env = trainer.config.env
    is_bare_id = env.id is not None and not (env.options or env.wrappers or env.atari)
    advice = f"Train for more steps, or look for faults with: twinrl check {env.id if is_bare_id else 'ENV'}"
    try:
        cause = _likeliest_cause(trainer, comparison)
    except Exception as error:  # A user's own piece need not give all that is measured.
        return None, f"No cause could be measured ({type(error).__name__}: {error}). {advice}"
    if cause is None:
        return None, f"No cause was found. {advice}"
    return cause.name, f"Likeliest cause: {cause.name}. {cause.advice}"


def _likeliest_cause(trainer: OnlineTrainer, comparison: _Comparison) -> Cause | None:
    sample = trainer.sample(np.random.default_rng(0), _SAMPLED_STEPS)
    if sample is None or sample.steps < _FEWEST_SAMPLED_STEPS:
        return None
    first, last = trainer.tally.first_and_last_returns()
    no_reward = _no_reward(sample.rewards, first + last)
    # If random play meets different rewards, then it is the policy that has stopped meeting them.
    if no_reward and len(set(comparison.random)) <= 1:
        return no_reward
    return next(causes_in_model(trainer.state, sample.inputs, sample.replayed), no_reward)


def _no_reward(rewards: Sequence[float], returns: Sequence[float]) -> Cause | None:
    """`rewards` are the lowest and the highest of recent steps, and `returns` those of the first and last episodes."""
    if len(set(rewards)) > 1 or len(set(returns)) > 1 or not (rewards or returns):
        return None
    same = f"Every recent step paid {rewards[0]:g}" if rewards else f"Every episode returned {returns[0]:g}"
    return Cause(
        "no reward seen",
        f"{same}, so nothing tells good actions from bad. Try more steps, curiosity, or a reward for progress.",
    )


def _mean(returns: Sequence[float]) -> float | None:
    return float(np.mean(returns)) if returns else None

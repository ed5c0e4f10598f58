"""What a replay algorithm's `hindsight` comes to in a run's environment."""

from typing import TypeVar

from twinrl.core.errors import SpecError
from twinrl.core.model.plan import Plan
from twinrl.envs.goal_trial import open_goal_rules
from twinrl.envs.goals import DESIRED, goal_layout, has_goals
from twinrl.envs.stepping import Environments
from twinrl.replay.hindsight import Hindsight
from twinrl.training.algorithm import Algorithm, ReplayAlgorithm

A = TypeVar("A", bound=Algorithm)


def settle_hindsight(algorithm: A, envs: Environments, plan: Plan, is_new: bool) -> tuple[A, list[str]]:
    """Return the algorithm with `auto` decided, and lines for the user. If it is on, `envs` get their `goals`.

    Args:
        algorithm: The config's.
        envs: Those that will train, before they start.
        plan: That of the model.
        is_new: False for a resumed run, whose environment has been tried already.

    Raises:
        SpecError: If the config asks for hindsight, and the environment or the model rules it out.
    """
    if not isinstance(algorithm, ReplayAlgorithm):
        return algorithm, []
    wanted = algorithm.hindsight
    if wanted != "auto" and not isinstance(wanted, Hindsight):
        return algorithm, []
    try:
        if envs.agents:
            raise SpecError("it has several agents")
        if has_goals(envs.observation_space):
            _check_model(plan)
        envs.follow_goals(open_goal_rules(envs, plan.spec, with_trial=is_new))
    except SpecError as error:
        if wanted != "auto":
            raise SpecError(
                f"algorithm.hindsight: goals cannot be swapped in {envs.config.name}: {error}. "
                "Mend that, or set hindsight: false."
            ) from None
        notes = (
            [f"Hindsight is off in this environment: {error}."] if has_goals(envs.observation_space) else []
        )
        return algorithm.replace(hindsight=False), notes
    options = wanted if isinstance(wanted, Hindsight) else Hindsight()
    share = f"{options.goals} steps in {options.goals + 1}"
    note = f"Hindsight: {share} are replayed with a goal that their episode has achieved."
    return algorithm.replace(hindsight=options), [note]


def _check_model(plan: Plan) -> None:
    if plan.has_memory:
        raise SpecError("model.memory is set, and a stored memory has seen the real goal")
    desired = goal_layout(plan.observation_space, DESIRED)
    if not {field.name for field in desired.fields} <= {field.name for field in plan.observations.fields}:
        raise SpecError(f"the model does not read all of its {DESIRED}")

"""Let a new run's head choose among the items of a list, where the environment shows that its action does."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from twinrl.core.heads.policy import ActorCriticHead, PolicyHead
from twinrl.core.heads.q import ParametricQHead, QHead
from twinrl.core.model.plan import Plan
from twinrl.core.spaces import tree
from twinrl.envs.pointing import list_pointed_at
from twinrl.envs.stepping import Environments
from twinrl.training.config.online import RunConfig
from twinrl.training.setup.completing import over_default_head


def settle_candidates(
    written: Mapping[str, Any], config: RunConfig, envs: Environments, plan: Plan
) -> tuple[Mapping[str, Any], list[str]]:
    """Return the spec with the `candidates_key` that the masks show, and lines for the user.

    A `set` knows nothing of its items' order, so without that key no head could learn which index to give.

    Args:
        written: The keys of the spec that the config or the default model has given.
        config: The run's.
        envs: Those that will train, before they start.
        plan: That of `written`.
    """
    read = {field.path for field in plan.encoded.fields}
    lists = [
        path
        for path, part in tree.leaves(plan.observation_space)
        if isinstance(part, spaces.Sequence) and any(tree.is_inside(each, path) for each in read)
    ]
    head = _open_head(written, config) if lists and isinstance(plan.action_space, spaces.Discrete) else None
    if head is None:
        return written, []
    path = list_pointed_at(envs, plan.spec.mask_key, lists)
    if path is None:
        names = " or ".join(tree.dotted("observation", each) for each in lists)
        return written, [
            f"Candidates: none, since no mask shows that an action picks an item of {names}. If it does, name "
            "that list as the head's candidates_key, or the model cannot tell which index an item has."
        ]
    note = f"Candidates: the masks show that an action picks an item of {tree.dotted('observation', path)}."
    return {**written, "head": head | {"candidates_key": path[0] if len(path) == 1 else path}}, [note]


def _open_head(written: Mapping[str, Any], config: RunConfig) -> dict[str, Any] | None:
    """Return the options of a head that is ready for a `candidates_key`. None if the user has decided otherwise."""
    head = over_default_head(written.get("head", {}), config.algorithm.default_head())
    if not isinstance(head, dict) or head.keys() & {"candidates_key", "candidates"}:
        return None
    if head["type"] is QHead and "head" not in (config.model or {}):
        return head | {"type": ParametricQHead}
    return head if head["type"] in (PolicyHead, ActorCriticHead) else None

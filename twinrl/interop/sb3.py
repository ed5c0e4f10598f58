"""Import an agent that Stable-Baselines3 or sb3-contrib saved."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl import backends
from twinrl.core.errors import FormatError, InputError, TwinRLError, UnsupportedError
from twinrl.core.networks.plan import Plan
from twinrl.core.runtime import TAKES_MASK
from twinrl.core.spaces.tree import Space
from twinrl.interop import pickles
from twinrl.interop.pickles import Record
from twinrl.interop.sb3_archive import Archive, read_space, read_vecnormalize, reading
from twinrl.interop.sb3_features import is_pixels
from twinrl.interop.sb3_policies import Translation
from twinrl.models import checked_weights

NOTES = "import_notes"
"""The key of an imported model's metadata that lists what was not carried over."""

_Translate = Callable[[Translation], dict[str, Any]]
_FAMILIES: list[tuple[str, str, _Translate]] = [
    (
        "stable_baselines3.common.policies",
        "ActorCriticPolicy ActorCriticCnnPolicy MultiInputActorCriticPolicy",
        Translation.actor_critic,
    ),
    (
        "sb3_contrib.common.maskable.policies",
        "MaskableActorCriticPolicy MaskableActorCriticCnnPolicy MaskableMultiInputActorCriticPolicy",
        Translation.actor_critic,
    ),
    (
        "sb3_contrib.common.recurrent.policies",
        "RecurrentActorCriticPolicy RecurrentActorCriticCnnPolicy RecurrentMultiInputActorCriticPolicy",
        Translation.actor_critic,
    ),
    ("stable_baselines3.dqn.policies", "DQNPolicy CnnPolicy MultiInputPolicy", Translation.dqn),
    ("stable_baselines3.sac.policies", "SACPolicy CnnPolicy MultiInputPolicy", Translation.sac),
]
_POLICIES = {
    f"{module}.{name}": translate for module, names, translate in _FAMILIES for name in names.split()
}


def import_sb3(
    path: str | os.PathLike[str],
    *,
    vecnormalize: str | os.PathLike[str] | None = None,
    env: Any = None,
    channels_last: bool = False,
    backend: str | None = None,
) -> tuple[Any, list[str]]:
    """The model in an agent's `.zip`, and a list of what was not carried over. No pickle's code is run.

    `env` (an id, a factory or a run config's `env`) supplies spaces that the file does not state readably. Images
    are taken as the file has them, channels first, unless `channels_last` is set or `env` has them so.
    """
    archive, normaliser = Archive(path), None if vecnormalize is None else read_vecnormalize(vecnormalize)
    given, metadata = _environment(env)
    with reading(path):
        policy = archive.setting("policy_class")
        if not (isinstance(policy, Record) and policy.args is None and policy.name in _POLICIES):
            raise UnsupportedError(
                f"the policy {policy if isinstance(policy, Record) else 'class'} is not supported. twinrl imports the "
                "built-in policies of PPO, A2C, DQN, SAC, RecurrentPPO and MaskablePPO."
            )
        saved, space, actions = _spaces(archive, given, channels_last)
        settings = pickles.mapping(archive.setting("policy_kwargs") or {})
        translation = Translation(archive.weights, settings, saved, space, actions)
        spec = _POLICIES[policy.name](translation)
        weights, notes = (
            translation.transfer.weights,
            ["The optimiser and the training settings are not carried over."],
        )
        if translation.transfer.left:
            raise UnsupportedError(
                f"the weight {min(translation.transfer.left)} belongs to no layer that twinrl knows."
            )
        if normaliser is not None:
            spec["preprocessors"], weights = [normaliser[0]], weights | normaliser[1]
        plan = Plan(spec, space, actions)
        weights = checked_weights({name: p.shape for name, p in plan.parameters.items()}, weights, "float32")
    notes += translation.notes
    if vecnormalize is not None:
        notes.append("VecNormalize's scaling of rewards is not carried over; values are in its scaled units.")
    elif spec["head"]["type"] == "actor_critic" and archive.has("_last_original_obs"):
        notes.append(
            "This agent was trained under VecNormalize. Without its file (--vecnormalize) it will act wrongly."
        )
    if given is None and not channels_last and _map_images(saved, _to_last) != saved:
        notes.append(
            "Images are taken channels first. If yours have them last, pass --env or --channels-last."
        )
    model = backends.load(backend).from_plan(plan, weights)
    backends.runtime(model).metadata.update(
        metadata, **{NOTES: notes, TAKES_MASK: ".maskable." in policy.name}
    )
    return model, notes


def _environment(env: Any) -> tuple[tuple[Space, Space] | None, dict[str, Any]]:
    if env is None:
        return None, {}
    from twinrl.training.environments import EnvConfig, describe_env, make_env

    with make_env(env) as made:
        both = made.observation_space, made.action_space
    return both, describe_env(EnvConfig.of(env))


def _map_images(space: Space, change: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _map_images(part, change)) for key, part in space.spaces.items()])
    return spaces.Box(0, 255, change(space.shape or ()), np.uint8) if is_pixels(space) else space


def _to_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[1:], shape[0])


def _as_sb3_sees(shape: tuple[int, ...]) -> tuple[int, ...]:
    """It takes the smallest side for the channels, and moves them first."""
    return shape if shape[0] == min(shape) else (shape[2], *shape[:2])


def _outline(space: Any) -> Any:
    """What a network depends on: kinds, shapes and numbers of choices."""
    if isinstance(space, spaces.Dict):
        return {key: _outline(part) for key, part in space.spaces.items()}
    choices = [np.asarray(getattr(space, key, 0)).tolist() for key in ("n", "nvec")]
    return type(space).__name__, space.shape, choices, bool(np.any(getattr(space, "start", 0)))


def _spaces(
    archive: Archive, given: tuple[Space, Space] | None, channels_last: bool
) -> tuple[Space, Space, Space]:
    """The observation space as the network saw it, the one that the model is to take, and the action space."""
    found = []
    for index, key in enumerate(("observation_space", "action_space")):
        try:
            with reading(key):
                found.append(read_space(archive.setting(key)))
        except TwinRLError as error:
            if given is None:
                raise FormatError(f"{error} Pass --env to supply the spaces.") from None
            found.append(given[1] if index else _map_images(given[0], _as_sb3_sees))
    saved, actions = found
    if given is None:
        return saved, _map_images(saved, _to_last) if channels_last else saved, actions
    views = (given[0], _map_images(given[0], _as_sb3_sees))
    if _outline(saved) not in map(_outline, views) or _outline(actions) != _outline(given[1]):
        raise InputError(
            f"the agent takes {saved!s:.200} and acts in {actions!s:.200}, "
            f"but the environment has {given[0]!s:.200} and {given[1]!s:.200}."
        )
    return saved, given[0], actions

"""Import an agent that Stable-Baselines3 or sb3-contrib saved."""

from collections.abc import Callable
from typing import Any

from twinrl import backends
from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.runtime import TAKES_MASK
from twinrl.core.model.plan import Plan
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.interop import pickles
from twinrl.interop.pickles import Record
from twinrl.interop.sb3.archive import Archive, reading
from twinrl.interop.sb3.normalizer import read_vecnormalize
from twinrl.interop.sb3.policies import Translation
from twinrl.interop.sb3.spaces import agent_spaces, as_predicted, with_channels_last
from twinrl.models import checked_weights

NOTES = "import_notes"
"""The key of an imported model's metadata that lists what was not carried over."""

_NO_OPTIMISER = "The optimiser and the training settings are not carried over."
_CHANNELS_FIRST = "Images are taken channels first. If yours have them last, pass --env or --channels-last."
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


@checked
def import_sb3(
    path: PathName,
    *,
    vecnormalize: PathName | None = None,
    env: Any = None,
    channels_last: Flag = False,
    backend: str | None = None,
) -> tuple[Any, list[str]]:
    """The model in an agent's `.zip`, and a list of what was not carried over. No pickle's code is run.

    `env` (an id, a factory or a run config's `env`) supplies spaces that the file does not state readably. Images
    are taken as the file has them, channels first, unless `channels_last` is set or `env` has them so.
    """
    archive, (given, metadata) = Archive(path), _environment(env)
    with reading(path):
        policy = _policy(archive)
        maskable, found = (
            ".maskable." in policy,
            agent_spaces(archive, given, channels_last, bool(vecnormalize)),
        )
        actions, notes = as_predicted(found.actions, maskable)
        settings = pickles.mapping(archive.setting("policy_kwargs") or {})
        translation = Translation(archive.weights, settings, found._replace(actions=actions))
        spec, weights = _POLICIES[policy](translation), translation.transfer.finished()
    if vecnormalize is not None:
        spec["preprocessors"], statistics = read_vecnormalize(vecnormalize, found)
        weights |= statistics
    with reading(path):
        plan = Plan(spec, found.taken, actions)
        weights = checked_weights({name: p.shape for name, p in plan.parameters.items()}, weights, "float32")
    notes += [_NO_OPTIMISER, *translation.notes, *_vecnormalize_notes(archive, policy, vecnormalize)]
    if given is None and not channels_last and with_channels_last(found.saved) != found.saved:
        notes.append(_CHANNELS_FIRST)
    model = backends.load(backend).from_plan(plan, weights)
    backends.runtime(model).metadata.update(metadata, **{NOTES: list(notes), TAKES_MASK: maskable})
    return model, notes


def _policy(archive: Archive) -> str:
    policy = archive.setting("policy_class")
    if not (isinstance(policy, Record) and policy.args is None and policy.name in _POLICIES):
        raise UnsupportedError(
            f"the policy {policy if isinstance(policy, Record) else 'class'} is not supported. twinrl imports the "
            "built-in policies of PPO, A2C, DQN, SAC, RecurrentPPO and MaskablePPO."
        )
    return policy.name


def _vecnormalize_notes(archive: Archive, policy: str, vecnormalize: object) -> list[str]:
    if vecnormalize is not None:
        return ["VecNormalize's scaling of rewards is not carried over; values are in its scaled units."]
    if not archive.has("_last_original_obs"):
        return []
    # Only VecNormalize sets that in an on-policy agent, but DQN and SAC always do.
    known = _POLICIES[policy] is Translation.actor_critic
    cause = (
        "This agent was trained under VecNormalize, so" if known else "If it was trained under VecNormalize,"
    )
    return [f"{cause} it will act wrongly without that file (--vecnormalize)."]


def _environment(env: Any) -> tuple[tuple[Space, Space] | None, dict[str, Any]]:
    if env is None:
        return None, {}
    from twinrl.envs import EnvConfig, describe_env, make_env

    with make_env(env) as made:
        both = made.observation_space, made.action_space
    return both, describe_env(EnvConfig.of(env))

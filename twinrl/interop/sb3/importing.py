"""Import an agent that Stable-Baselines3 or sb3-contrib saved."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from twinrl.core.errors import InputError, UnsupportedError
from twinrl.core.execution.runtime import TAKES_MASK, BackendName, BuiltModel
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.interop import pickles
from twinrl.interop.imported import NO_OPTIMISER, build_imported, describe_environment, plan_imported
from twinrl.interop.parts import Part
from twinrl.interop.pickles import Record
from twinrl.interop.sb3.archive import Archive, reading
from twinrl.interop.sb3.normalizer import find_beside, read_vecnormalize, seems_normalized
from twinrl.interop.sb3.policies import PolicyImporter
from twinrl.interop.sb3.spaces import agent_spaces, as_predicted, with_channels_last

_CHANNELS_FIRST = "Images are taken channels first. If yours have them last, pass --env or --channels-last."
_Import = Callable[[PolicyImporter], Part]
_FAMILIES: list[tuple[str, str, _Import]] = [
    (
        "stable_baselines3.common.policies",
        "ActorCriticPolicy ActorCriticCnnPolicy MultiInputActorCriticPolicy",
        PolicyImporter.actor_critic,
    ),
    (
        "sb3_contrib.common.maskable.policies",
        "MaskableActorCriticPolicy MaskableActorCriticCnnPolicy MaskableMultiInputActorCriticPolicy",
        PolicyImporter.actor_critic,
    ),
    (
        "sb3_contrib.common.recurrent.policies",
        "RecurrentActorCriticPolicy RecurrentActorCriticCnnPolicy RecurrentMultiInputActorCriticPolicy",
        PolicyImporter.actor_critic,
    ),
    ("stable_baselines3.dqn.policies", "DQNPolicy CnnPolicy MultiInputPolicy", PolicyImporter.dqn),
    ("stable_baselines3.sac.policies", "SACPolicy CnnPolicy MultiInputPolicy", PolicyImporter.sac),
    ("stable_baselines3.td3.policies", "TD3Policy CnnPolicy MultiInputPolicy", PolicyImporter.td3),
    ("sb3_contrib.tqc.policies", "TQCPolicy CnnPolicy MultiInputPolicy", PolicyImporter.sac),
    ("sb3_contrib.qrdqn.policies", "QRDQNPolicy CnnPolicy MultiInputPolicy", PolicyImporter.qr_dqn),
]
_POLICIES = {f"{module}.{name}": method for module, names, method in _FAMILIES for name in names.split()}


@checked
def import_sb3(
    path: PathName,
    *,
    vecnormalize: PathName | None = None,
    env: Any = None,
    channels_last: Flag = False,
    backend: BackendName | None = None,
) -> tuple[BuiltModel, list[str]]:
    """Import an agent of Stable-Baselines3 or sb3-contrib. No pickle's code is run.

    Args:
        path: The agent's `.zip`.
        vecnormalize: The file of the `VecNormalize` that it was trained under. Left out, it is looked for beside
            the agent.
        env: An id, a factory or a run config's `env`. It supplies any space that the file does not state readably.
        channels_last: Take images as `[height, width, channels]`. Otherwise they are taken as `env` gives them,
            or else as the file has them, channels first.
        backend: The backend to build on.

    Returns:
        The model, and notes on what was not carried over.
    """
    archive = Archive(path)
    env_spaces, metadata = describe_environment(env)
    with reading(path):
        policy_class = _policy_class(archive)
        maskable = ".maskable." in policy_class
        vecnormalize = vecnormalize or find_beside(archive.path)
        spaces = agent_spaces(archive, env_spaces, channels_last, normalised=bool(vecnormalize))
        if vecnormalize is None and _needs_vecnormalize(archive, policy_class, spaces.saved):
            raise InputError(
                "the agent was trained under VecNormalize, and would act wrongly without its statistics. Give that "
                f"file with --vecnormalize, or put it beside the agent as {archive.path.stem}.vecnormalize.pkl."
            )
        action_space, notes = as_predicted(spaces.actions, maskable)
        settings = pickles.mapping(archive.setting("policy_kwargs") or {})
        importer = PolicyImporter(archive.weights, settings, spaces._replace(actions=action_space))
        spec, weights = _POLICIES[policy_class](importer)
        importer.weights.check_all_used()
    if vecnormalize is not None:
        spec["preprocessors"], statistics = read_vecnormalize(vecnormalize, spaces)
        weights |= statistics
        notes.append(
            f"Read {Path(vecnormalize).name}. Its scaling of rewards is not carried over, so values are in its units."
        )
    with reading(path):
        plan, weights = plan_imported(spec, weights, spaces.observations, action_space)

    notes += [NO_OPTIMISER, *importer.notes]
    takes_channels_first = with_channels_last(spaces.saved) != spaces.saved
    if takes_channels_first and env_spaces is None and not channels_last:
        notes.append(_CHANNELS_FIRST)
    return build_imported(plan, weights, backend, notes, metadata | {TAKES_MASK: maskable}), notes


def _policy_class(archive: Archive) -> str:
    """Return the dotted name of the agent's policy class, which must be one of `_POLICIES`."""
    policy = archive.setting("policy_class")
    if not (isinstance(policy, Record) and policy.args is None and policy.name in _POLICIES):
        raise UnsupportedError(
            f"the policy {policy if isinstance(policy, Record) else 'class'} is not supported. twinrl imports the "
            "built-in policies of PPO, A2C, TRPO, DQN, QR-DQN, SAC, TQC, TD3, DDPG, RecurrentPPO and MaskablePPO."
        )
    return policy.name


def _needs_vecnormalize(archive: Archive, policy_class: str, space: Space) -> bool:
    """Return whether the agent's file shows that it was trained under a `VecNormalize`."""
    if not archive.has("_last_original_obs"):
        return False
    if _POLICIES[policy_class] is PolicyImporter.actor_critic:  # In these, only a VecNormalize sets that.
        return True
    # The others always set it, and the two observations differ by a step if by nothing else.
    return archive.has("_last_obs") and seems_normalized(
        archive.setting("_last_obs"), archive.setting("_last_original_obs"), space
    )

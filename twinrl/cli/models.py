"""`twinrl summary` and `twinrl parity`."""

import copy
import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinrl.cli import console
from twinrl.core.errors import InputError, MissingFileError, RunError, TwinRLError

if TYPE_CHECKING:
    from twinrl.core.execution.runtime import BuiltModel
    from twinrl.core.spaces.tree import Space
    from twinrl.envs import EnvConfig
    from twinrl.envs.masks import MaskedEnv

app = typer.Typer()

_FEWEST_OBSERVATIONS = 64

Source = Annotated[
    str, typer.Argument(metavar="SPEC|MODEL", help="A YAML or JSON spec, a saved model or a run.")
]
Obs = Annotated[
    str | None,
    typer.Option(metavar="SPACE", help='The observation space, such as "Box(-1, 1, (4,))". Replaces --env.'),
]
Actions = Annotated[
    str | None,
    typer.Option(metavar="SPACE", help='The action space, such as "Discrete(2)". Goes with --obs.'),
]


@app.command()
def summary(
    source: Source,
    env: console.Env = None,
    obs: Obs = None,
    actions: Actions = None,
    imports: console.Imports = None,
    json: console.Json = False,
) -> None:
    """Show a model's layers, shapes and parameter counts.

    This loads no framework. A spec needs spaces: give --env, or --obs and --actions.
    """
    from twinrl.core.model.plan import Plan
    from twinrl.core.model.summary import Summary
    from twinrl.storage import describe

    console.prepare(imports)
    if spaces := _given_spaces(source, env, obs, actions):
        plan = Plan(source, *spaces)
    elif _is_model(source):
        if env is not None:
            raise InputError(f"{source}: a saved model has its own spaces. Leave out --env.")
        plan = describe(source).plan
    else:
        _check_spec(source)
        with _open_env(_env_config(env, imports)) as environment:
            plan = Plan(source, environment.observation_space, environment.action_space)
    if json:
        console.say_json(Summary(plan).to_dict())
    else:
        console.say(Summary(plan))


def _given_spaces(
    source: str, env: str | None, obs: str | None, actions: str | None
) -> "tuple[Space, Space] | None":
    """Return the spaces that `--obs` and `--actions` give, or None if neither flag is there."""
    from twinrl.core.spaces.parsing import parse_space

    if obs is None and actions is None:
        return None
    if _is_model(source):
        raise InputError(f"{source}: a saved model has its own spaces. Leave out --obs and --actions.")
    if env is not None:
        raise InputError("--env gives the spaces, and so do --obs and --actions. Choose one way.")
    obs = console.require(obs, "--obs", "--actions gives only the action space.")
    actions = console.require(actions, "--actions", "--obs gives only the observation space.")
    return parse_space(obs, "--obs"), parse_space(actions, "--actions")


def _is_model(source: str) -> bool:
    if not os.path.exists(source):
        raise MissingFileError(f"{source}: no such spec, model or run.")
    return os.path.isdir(source)


def _check_spec(file: str) -> None:
    """Report a mistake in the spec itself before asking for its environment."""
    from twinrl.core.model.spec import ModelSpec

    ModelSpec.read(file)


@app.command()
def parity(
    source: Source,
    env: console.Env = None,
    obs: Obs = None,
    actions: Actions = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="An ONNX or LiteRT file to check against the saved model."),
    ] = None,
    backend: console.Backend = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Check in float32 or float64. Default: the model's own type."),
    ] = None,
    device: console.Device = None,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="The seed of the random inputs and weights.")
    ] = 0,
    imports: console.Imports = None,
    json: console.Json = False,
) -> None:
    """Check that a model is the same on every backend.

    This compares outputs, actions, probabilities and gradients on all installed backends. With --against, it
    compares an exported file with the model. The exit status is 1 if they differ.
    """
    import twinrl
    from twinrl import backends

    if against is not None:
        _check_against(source, {"--backend": backend, "--dtype": dtype, "--device": device})
    backend = backends.resolve(backend)
    console.prepare(imports)
    observations = None
    build = functools.partial(
        twinrl.build, source, backend=backends.REFERENCE_BACKEND, seed=seed, dtype=dtype or "float32"
    )
    # NumPy reads the input first, so that a mistake in it is reported before the frameworks take seconds to load.
    if spaces := _given_spaces(source, env, obs, actions):
        model = build(*spaces)
    elif _is_model(source):
        model = twinrl.load(source, backends.REFERENCE_BACKEND, dtype=dtype)
        if env is not None:
            config = _env_config(env, imports, backends.runtime(model).metadata)
            with _open_env(config) as environment:
                observations = _collect_observations(environment, config, model, seed)
    else:
        _check_spec(source)
        config = _env_config(env, imports)
        with _open_env(config) as environment:
            model = build(environment.observation_space, environment.action_space)
            observations = _collect_observations(environment, config, model, seed)
    if against is None:
        console.prepare(backends=[backend, *backends.installed()], device=device)
        with console.quiet():
            model = twinrl.convert(model, backend, device=device)
            report = twinrl.check_parity(model, observations=observations, seed=seed)
    else:
        from twinrl.interop.files.checking import check_file

        with console.quiet():
            report = check_file(model, against, observations, seed)
    console.conclude(report, json)


def _check_against(source: str, flags: Mapping[str, str | None]) -> None:
    """Refuse what does not go with `--against`."""
    if not _is_model(source):
        raise InputError(
            f"{source}: --against needs a saved model or a run, since a spec has no trained weights."
        )
    for flag, value in flags.items():
        if value is not None:
            raise InputError(
                f"{flag} does not go with --against, which runs the model in NumPy and in float32."
            )


def _env_config(
    env: str | None, imports: list[str] | None, metadata: Mapping[str, Any] | None = None
) -> "EnvConfig":
    """Return the config that `--env` names. Given a model's `metadata`, it is wrapped as in that training."""
    from twinrl.envs import EnvConfig, saved_env

    named = console.require(
        env,
        "--env",
        "a spec takes its spaces from an environment, as in --env CartPole-v1, or from --obs and --actions.",
    )
    settings = console.env_settings(named, imports)
    with console.quiet():
        return EnvConfig.of(settings) if metadata is None else saved_env(metadata, settings)


def _open_env(config: "EnvConfig") -> "MaskedEnv":
    from twinrl.envs import make_env

    with console.quiet():
        return make_env(config)


def _collect_observations(env: "MaskedEnv", config: "EnvConfig", model: "BuiltModel", seed: int) -> list[Any]:
    """Return real observations, as the model reads them. The model itself acts, so that its masks hold."""
    from twinrl import backends
    from twinrl.envs.episodes import EpisodeRunner, Timestep
    from twinrl.parity.samples import rows_for
    from twinrl.policy import Policy
    from twinrl.records.translating import translator

    translate = translator(backends.runtime(model))
    policy = None if model.plan.head is None else Policy(model, seed, masks=False)
    if policy is not None:
        env.fit_masks_to(backends.runtime(model))
    count = max(rows_for(model.plan), _FEWEST_OBSERVATIONS)
    observations: list[Any] = []

    def act(timestep: Timestep) -> Any:
        model_obs, _ = translate.one(copy.deepcopy(timestep.obs), None)
        observations.append(model_obs)
        if policy is None:
            return env.action_space.sample()
        return policy.act(timestep.obs, action_mask=timestep.mask, reward=0.0)

    env.action_space.seed(seed)
    runner = EpisodeRunner(env, config)
    try:
        while len(observations) < count:
            reset_seed = None if observations else seed
            for _ in runner.run(act, reset_seed, max_steps=count - len(observations)):
                pass
    except RunError:  # A NaN ends the collecting. If it is the model's, the check goes on to locate it.
        return observations
    except TwinRLError as error:
        raise type(error)(f"{config.name} does not fit the model: {error}") from None
    except Exception as error:
        raise RunError(f"{config.name}, step {len(observations)}: {type(error).__name__}: {error}") from error
    return observations

"""The settings of a run that learns from a log."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrl.core.specs.options import NonNegative, Number, Positive, Size
from twinrl.core.specs.registry import AsDict, chosen_by
from twinrl.logs.options import LogOptions
from twinrl.training.algorithm import ENVIRONMENT_OPTIONS, ReplayAlgorithm, choose_algorithm
from twinrl.training.config.assignments import Assignment
from twinrl.training.config.reading import ConfigSource, TrainingConfig, WrittenSpec, as_list

Bounds = Annotated[tuple[Number, ...], BeforeValidator(as_list)]
"""One number for all components of an action, or one for each."""


def _choose_replay_algorithm(entry: object) -> ReplayAlgorithm:
    algorithm = choose_algorithm(entry)
    if not isinstance(algorithm, ReplayAlgorithm):
        raise ValueError(
            f"{algorithm.type} learns from its own rollouts, so it cannot use a log. "
            "Use cql, bc, iql, or another algorithm that learns from a replay."
        )
    return algorithm


class OfflineConfig(TrainingConfig):
    default_algorithm: ClassVar[str] = "twinrl.cql"
    algorithm_keys: ClassVar[tuple[str, ...]] = (
        "target", "gamma", "conservative_weight", "reward_burnin", "target_update_rate", "double", "loss",
        "batch_size", "learning_rate", "optimizer", "max_grad_norm",
    )  # fmt: skip

    log: LogOptions = LogOptions()
    model: WrittenSpec | None = Field(default_factory=dict)
    algorithm: Annotated[ReplayAlgorithm, chosen_by(_choose_replay_algorithm), AsDict]
    action_bounds: tuple[Bounds, Bounds] | None = None
    """The lowest and the highest continuous action, for a policy. Left out, they are the log's own."""
    reward_scale: Positive | None = None
    """What the rewards are multiplied by, and so the model's values too. Left out, the run finds its own units."""
    time_unit: Positive | None = None
    """The `time_diff` that `gamma` applies to. Left out, it is the log's usual gap, or 1 if `gamma` is given."""
    max_candidates: Annotated[Size, Field(le=100_000)] | None = None
    temperature: NonNegative = 0.0
    steps: Size = 10_000
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.1
    log_every: Size = 250
    evaluate_every: Size | None = 2000
    checkpoint_every: Size = 2000

    @model_validator(mode="after")
    def _has_no_environment(self) -> Self:
        fields = type(self.algorithm).model_fields
        for name in self.algorithm.model_fields_set.intersection(ENVIRONMENT_OPTIONS):
            if getattr(self.algorithm, name) != fields[name].default:
                raise ValueError(
                    f"algorithm.{name}: applies to training in an environment, and not to a log."
                )
        return self

    def to_save(self, algorithm: ReplayAlgorithm) -> dict[str, Any]:
        """Return the config as a run saves it, with each option of its settled `algorithm` that applies to a log."""
        options = {key: value for key, value in algorithm.to_dict().items() if key not in ENVIRONMENT_OPTIONS}
        return self.to_dict() | {"algorithm": options}


def read_config(
    source: ConfigSource | None, flags: Mapping[str, Any], assignments: Sequence[Assignment] = ()
) -> OfflineConfig:
    """Return the validated config, which knows which keys were written; see `TrainingConfig.load`."""
    return OfflineConfig.load({} if source is None else source, flags, assignments)

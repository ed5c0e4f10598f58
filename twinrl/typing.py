"""The types that an algorithm's annotations need: those of its arguments, and those that check its options."""

from twinrl.core.execution.bound_model import BoundModel, Copies
from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.q_learning import ErrorLoss
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import EncoderSpec
from twinrl.core.graph.memory import MemorySpec
from twinrl.core.graph.preprocessor import PreprocessorSpec
from twinrl.core.learning.batches import ReplayBatch, RolloutBatch, Trajectories
from twinrl.core.learning.schedules import ScheduledFraction
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import AnyCase, AutoOrFlag, Count, NonNegative, Number, Positive, Size, Sizes
from twinrl.training.algorithm import Rate
from twinrl.training.experience.action_noise import NoiseColor
from twinrl.training.experience.exploration import Exploration
from twinrl.training.task import LoggedRewards, Task

__all__ = [
    "Activation", "AnyCase", "Arrays", "AutoOrFlag", "BoundModel", "Copies", "Count", "EncoderSpec", "ErrorLoss",
    "Exploration", "Learner", "LoggedRewards", "MemorySpec", "NoiseColor", "NonNegative", "Number", "Plan",
    "Positive", "PreprocessorSpec", "Rate", "ReplayBatch", "RolloutBatch", "ScheduledFraction", "Size", "Sizes",
    "Space", "Task", "Tensor", "Tensors", "Trajectories",
]  # fmt: skip

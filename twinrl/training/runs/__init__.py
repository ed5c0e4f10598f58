"""What every kind of training shares: the run folder, metrics, progress and a clean stop."""

from twinrl.training.runs.checkpoints import Checkpoint
from twinrl.training.runs.folder import RunFolder
from twinrl.training.runs.interrupts import Interrupts
from twinrl.training.runs.metrics import read_metrics
from twinrl.training.runs.progress import Progress

__all__ = ["Checkpoint", "Interrupts", "Progress", "RunFolder", "read_metrics"]

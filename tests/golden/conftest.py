import pytest

import twinrl
from examples.autoregressive import Autoregressive
from twinrl.envs import group


@pytest.fixture(autouse=True)
def own_distribution_of_the_golden_models(own_registries):
    """It was saved under a name that twinrl has since given to one of its own."""
    twinrl.register_distribution("autoregressive", Autoregressive)


@pytest.fixture(autouse=True)
def episodes_of_the_golden_runs(monkeypatch):
    """Seed each episode, as the releases that wrote the golden runs did.

    A resumed run then meets the same episodes, so its weights show whether all the rest was restored.
    """
    monkeypatch.setattr(group._TrackedEnv, "_go_on", group._TrackedEnv.seed_at)

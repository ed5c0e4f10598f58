import pytest

from twinrl.envs import group


@pytest.fixture(autouse=True)
def episodes_of_the_golden_runs(monkeypatch):
    """Seed each episode, as the releases that wrote the golden runs did.

    A resumed run then meets the same episodes, so its weights show whether all the rest was restored.
    """
    monkeypatch.setattr(group._TrackedEnv, "_go_on", group._TrackedEnv.seed_at)

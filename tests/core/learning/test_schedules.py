import pytest

from twinrl.core.errors import SpecError
from twinrl.core.learning.schedules import ScheduledFraction
from twinrl.core.specs.options import Options


class Settings(Options):
    rate: ScheduledFraction


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (0.3, [0.3, 0.3, 0.3, 0.3]),
        ("3e-4", [3e-4] * 4),
        ({"start": 1, "end": 0}, [1, 0.75, 0.5, 0]),
        ({"start": 1, "end": 0.2, "fraction": 0.5}, [1, 0.6, 0.2, 0.2]),
        ({"start": 0, "end": 1, "steps": 200}, [0, 0.125, 0.25, 0.5]),
        ({"type": "Cosine", "start": 1, "end": 0}, [1, 0.5 + 0.5**1.5, 0.5, 0]),
        ({"type": "exponential", "start": 1, "end": 1e-4}, [1, 0.1, 0.01, 1e-4]),
    ],
)
def test_values_by_hand_also_after_a_round_trip(rate, expected):
    schedule = Settings.read(Settings(rate=rate).to_dict()).rate
    assert [schedule.at(step, 100) for step in (0, 25, 50, 100)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (-1, "rate: expected a number from 0 up"),
        ("fast", "or a schedule"),
        (True, "or a schedule"),
        (2, "from 0 to 1, got 2"),
        ({"start": 1}, "rate.end: is required"),
        ({"start": 1, "end": 0, "steps": 5, "fraction": 0.5}, "not both"),
        ({"type": "exponential", "start": 1, "end": 0}, "above 0"),
    ],
)
def test_bad_schedules_are_refused(rate, message):
    with pytest.raises(SpecError, match=message):
        Settings(rate=rate)

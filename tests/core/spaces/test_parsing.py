import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

import twinrl
from twinrl.core.spaces.parsing import parse_space


@pytest.mark.parametrize(
    ("text", "space"),
    [
        (" box(-inf, inf, 4) ", Box(-np.inf, np.inf, (4,))),
        ("Box(shape=[4])", Box(-np.inf, np.inf, (4,))),
        ("gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)", Box(0, 255, (8, 8, 3), np.uint8)),
        (
            "Box([-1, 0], [1, 2], dtype='float64')",
            Box(np.array([-1.0, 0]), np.array([1.0, 2]), dtype=np.float64),
        ),
        ("Tuple(Discrete(3, start=-1), MultiBinary(2))", Tuple([Discrete(3, start=-1), MultiBinary(2)])),
        ("Tuple([MultiDiscrete([2, 3])])", Tuple([MultiDiscrete([2, 3])])),
        ("Dict(a=Dict({'b c': Sequence(Discrete(2))}))", Dict(a=Dict({"b c": Sequence(Discrete(2))}))),
    ],
)
def test_a_space_as_people_type_it(text, space):
    assert parse_space(text, "--obs") == space


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a space such as"),
        ("4", "expected a space such as"),
        ("Discrete(1 + 1)", "expected a space such as"),
        ("(" * 5000, "expected a space such as"),
        ("Discreet(2)", "Did you mean 'Discrete'"),
        ("print('run')", "unknown space 'print'"),
        ("Box(-1, 1)", "needs a shape"),
        ("Box(1, -1, 2)", "low"),
        ("Box(0, 1, (100000, 100000))", "over the limit"),
        ("Dict(a=3)", "space"),
        ("Dict({'a': Discrete(2), 'a': Discrete(3)})", "given twice"),
    ],
    ids=lambda value: value[:20],
)
def test_anything_else_is_refused(text, message):
    with pytest.raises(twinrl.TwinRLError, match=f"(?i)--obs: .*{message}"):
        parse_space(text, "--obs")

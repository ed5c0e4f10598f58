import numpy as np
import pytest
from numpy.testing import assert_array_equal

from twinrl.core.execution.recorder import record
from twinrl.numpy_backend.ops import NumpyOps

OPS = NumpyOps("float64")


def busy(ops, inputs):
    x, index = inputs["x'\n"], inputs["index"]
    left, right = ops.split(ops.cast(x), [1, 2])
    _, sums = ops.scan(lambda carry, now: ((carry[0] + now[0],), carry[0]), (ops.zeros((2,)),), (x,))
    flag = (ops.sum(x) > 0) & (ops.sum(x) < 100)
    return {
        "mixed": 1 - ops.concat([right**2, -left / 3]) * ops.asarray([1.0, 2.0, 3.0]) + sums,
        "picked": ops.where(~(index == 0) & flag, ops.pick(x, index), 2 / x[..., 0]),
        "flag": flag,
        "given": x,
    }


def example(seed, scale=1):
    rng = np.random.default_rng(seed)
    return {"x'\n": scale * rng.random((2, 3)), "index": rng.integers(3, size=2)}


def test_a_replay_equals_the_function_on_other_inputs():
    replay = record(OPS, busy, example(0))
    for inputs in (example(1), example(2, scale=1000)):
        for name, expected in busy(OPS, inputs).items():
            assert_array_equal(replay(inputs)[name], expected)


def test_unused_work_is_left_out_and_variables_are_read_anew():
    weight, calls = np.ones(2), []

    def function(ops, x):
        ops.call(lambda x: calls.append(x) or x + 1, x)
        return x * ops.exp(ops.variables(weight))

    replay = record(OPS, function, np.ones(2))
    weight[:] = 0
    assert_array_equal(replay(np.array([2.0, 3.0])), [2, 3])
    assert len(calls) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x: x if ops.sum(x) > 0 else -x,
        lambda ops, x: x * ops.to_numpy(x),
        lambda ops, x: x * np.asarray(x),
        lambda ops, x: np.exp(x),
        lambda ops, x: x * float(ops.sum(x)),
        lambda ops, x: x.clip(0, 1),
        lambda ops, x: x + ops.random("normal", (2,)),
    ],
)
def test_a_function_that_reads_values_or_draws_them_is_not_recorded(function):
    assert record(OPS, function, np.ones(2)) is None

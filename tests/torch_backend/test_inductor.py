"""`compile: true`. Each compilation takes many seconds, so few tests reach the compiler."""

import numpy as np
import pytest
import torch

import twinrl
from twinrl.core.execution.compiling import CompileWarning
from twinrl.torch_backend import compat, inductor

DQN = {
    "env": "CartPole-v1",
    "model": {"encoder": {"type": "mlp", "hidden": [16, 16]}},
    "algorithm": {"type": "dqn", "learning_starts": 20, "batch_size": 16},
    "steps": 120,
    "evaluation": None,
}


def trained(config, backend="torch", **arguments):
    return twinrl.get_weights(twinrl.train(config, backend, progress=False, **arguments))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::twinrl.core.execution.compiling.CompileWarning")
def test_a_compiled_run_learns_the_same_and_resumes_exactly(framework, tmp_path):
    threads = torch.get_num_threads()
    compiled = trained(DQN | {"compile": True}, framework)
    for name, weight in trained(DQN, framework).items():
        np.testing.assert_allclose(compiled[name], weight, atol=1e-5)
    assert torch.get_num_threads() == threads

    trained(DQN | {"compile": True}, framework, out=tmp_path, steps=60)
    with pytest.raises(twinrl.TwinRLError, match="started with another compile"):
        trained(DQN | {"compile": False}, framework, resume=tmp_path)
    np.testing.assert_equal(trained(DQN, framework, resume=tmp_path), compiled)


@pytest.mark.parametrize("sides", [(9, 3, 7), (9, 7, 1), (3, 7, 9), (9, 7, 8)])
def test_the_rewritten_products_are_products(sides):
    rows, inner, columns = sides
    generator = torch.Generator().manual_seed(0)
    shapes = [(columns,), (rows, inner), (inner, columns)]
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    graph = compat.trace(lambda *given: [torch.addmm(*given)], inputs, inductor._CPU_REWRITES)
    assert "addmm" not in graph.code
    assert ("aten.mm" in graph.code) == (min(sides) > 4)
    torch.testing.assert_close(graph(*inputs)[0], torch.addmm(*inputs))

    stacks = [torch.stack([x, x.flip(0)]) for x in inputs[1:]]
    graph = compat.trace(lambda *given: [torch.bmm(*given)], stacks, inductor._CPU_REWRITES)
    assert ("aten.bmm" in graph.code) == (min(sides) > 4)
    torch.testing.assert_close(graph(*stacks)[0], torch.bmm(*stacks))


@pytest.mark.slow
def test_with_no_compiler_the_run_goes_on_with_a_note():
    from torch._inductor import config

    no_compiler = config.patch({"cpp.cxx": ("no-such-compiler",)})
    never_compiled = DQN | {"model": {"encoder": {"type": "mlp", "hidden": [5]}}}
    with no_compiler, pytest.warns(CompileWarning, match="runs as without this option: .*compiler"):
        weights = trained(never_compiled | {"compile": True})
    np.testing.assert_equal(weights, trained(never_compiled))


def test_a_recurrent_kernel_is_not_traced_for_one_batchs_episode_starts():
    config = DQN | {"model": {"memory": {"type": "lstm", "size": 4}}, "steps": 40}
    with pytest.warns(CompileWarning, match="LSTM and GRU kernels are called anew"):
        weights = trained(config | {"compile": True})
    np.testing.assert_equal(weights, trained(config))


def test_too_long_a_graph_is_left_alone(monkeypatch):
    monkeypatch.setattr(inductor, "_MOST_OPERATIONS", 50)
    with pytest.warns(CompileWarning, match="operations would take too long to compile"):
        trained(DQN | {"compile": True})

"""A pickled model names only a stable entry point, and keeps all that a pickle keeps of any other object."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn.utils import prune

import twinrl
from tests.models import THREE, VECTOR, build, call, normal
from tests.parity.catalogue import ENTRIES
from twinrl.core.execution import pickling
from twinrl.migrations import old_modules

ROOT = Path(__file__).parents[1]
ENTRY_POINT = {"twinrl.restore_pickled"}


def twinrl_globals(value):
    """Return what the pickle of `value` asks of twinrl's modules, and the unpickled value."""
    names = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "twinrl":
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    return names, Spy(io.BytesIO(pickle.dumps(value))).load()


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture(params=[copy.deepcopy, through_torch_save])
def duplicate(request):
    return request.param


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("name", ENTRIES)
def test_a_pickle_names_only_the_entry_point(name, backend):
    model = twinrl.build(*ENTRIES[name], backend)
    has_head = model.plan.head is not None
    names, (again, _) = twinrl_globals((model, twinrl.Policy(model) if has_head else None))
    assert names == ENTRY_POINT
    assert type(again) is type(model)
    assert again.spec == model.spec
    np.testing.assert_equal(twinrl.get_weights(again), twinrl.get_weights(model))


def test_so_does_a_model_from_a_log_and_one_with_a_space_that_it_ignores(tmp_path):
    spec = {"encoder": {"type": "multi_input", "inputs": {"graph": "ignore"}}}
    space = spaces.Dict(graph=spaces.Graph(VECTOR, None), state=VECTOR)
    twinrl.save(twinrl.build(spec, space, THREE, "numpy"), tmp_path / "ignoring")
    for path in (tmp_path / "ignoring", ROOT / "tests/golden/1/offline"):
        model = twinrl.load(path, "numpy")
        names, policy = twinrl_globals(twinrl.Policy(model))
        assert names == ENTRY_POINT
        assert policy.model.twinrl_runtime.metadata == model.twinrl_runtime.metadata


def test_so_does_a_model_of_several_agents():
    model = twinrl.load(ROOT / "tests/golden/2/agents", "numpy")
    names, policy = twinrl_globals(twinrl.Policy(model))
    assert names == ENTRY_POINT
    assert policy.model.observation_space == model.observation_space


def halve(module, inputs, output):
    return output / 2


def test_a_copy_keeps_what_the_user_has_done_to_a_torch_model(duplicate):
    dense = {"type": "dense", "units": 4}
    model = build({"encoder": {"type": "stack", "layers": [dense] * 3}}, backend="torch", dtype="float32")
    layers = model.encoder.layers
    layers.get_submodule("0").register_forward_hook(halve)
    layers.add_module("1", torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()))
    with torch.no_grad():
        prune.l1_unstructured(layers.get_submodule("2"), "weight", 0.5)
    model.head.requires_grad_(False)
    model.double().train().encoder.eval()
    model.note = "mine"

    again, optimizer = duplicate((model, torch.optim.SGD(model.parameters(), 0.1)))

    assert again.note == "mine"
    assert [each.training for each in again.modules()] == [each.training for each in model.modules()]
    held = optimizer.param_groups[0]["params"]
    for old, new, optimised in zip(model.parameters(), again.parameters(), held, strict=True):
        assert new is optimised
        assert new is not old
        assert (new.dtype, new.requires_grad) == (torch.float64, old.requires_grad)
    np.testing.assert_equal(call(again, normal(3, 4)), call(model, normal(3, 4)))


def test_a_copy_of_a_recurrent_model_traces_with_its_own_weights(duplicate):
    again = duplicate(build({"memory": {"type": "lstm", "size": 3}}, backend="torch"))
    obs = torch.as_tensor(normal(2, 3, 4))
    weights = {name: 2 * x for name, x in again.named_parameters()}
    expected = torch.func.functional_call(again, weights, (obs,))["value"]
    mapped = torch.func.vmap(lambda x: torch.func.functional_call(again, weights, (x,))["value"])(obs[None])
    torch.testing.assert_close(mapped[0], expected)


class NativeLinear(twinrl.Layer):
    def build(self, scope, shape):
        return scope.native("linear", shape, torch=lambda: torch.nn.Linear(shape[0], 2)), (2,)


def test_a_copy_keeps_a_native_piece(duplicate):
    model = twinrl.build({"encoder": {"type": "stack", "layers": [NativeLinear]}}, VECTOR, THREE, "torch")
    np.testing.assert_equal(call(duplicate(model), normal(3, 4)), call(model, normal(3, 4)))


@pytest.mark.slow
def test_a_new_process_imports_the_backend_and_the_users_pieces(tmp_path):
    model = twinrl.build({"encoder": {"type": "stack", "layers": ["gain"]}}, VECTOR, THREE, "numpy")
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).spec.encoder.layers[0].type)"
    command = [sys.executable, "-c", code, tmp_path / "model.pickle"]
    assert subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout == "gain\n"


def test_a_field_that_a_pickle_lacks_takes_its_default():
    written = {"encoder": {"type": "mlp", "hidden": [3]}, "head": {"type": "policy"}}
    older = twinrl.ModelSpec.read(written)
    del vars(older)["freeze"], vars(older.encoder)["activation"], vars(older.head)["output_init"]
    assert pickle.loads(pickle.dumps(older)) == twinrl.ModelSpec.read(written)


def test_a_class_from_a_later_version_is_refused():
    with pytest.raises(twinrl.TwinRLError, match=r"holds a Hologram.*Upgrade"):
        twinrl.restore_pickled("Hologram")


def test_every_spec_class_of_release_1_has_its_stable_name():
    for names in old_modules.RESTORED.values():
        for name in names.split():
            assert name in [cls.__name__ for cls in pickling.class_named(name).__mro__]

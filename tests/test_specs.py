"""`twinrl.specs`: the built-in parts as typed classes."""

import ast
import inspect
import pickle
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import twinrl
from ci import spec_stubs
from tests.models import build
from tests.parity.catalogue import BOUNDED
from twinrl import backends, specs
from twinrl.core.model.registries import REGISTRIES
from twinrl.interop.export import formats

ROOT = Path(__file__).parents[1]
GOOD = """
import twinrl
from gymnasium.spaces import Discrete
from twinrl import ModelSpec, specs

class Mine(twinrl.Layer):
    gain: float = 1.0

layers = [specs.Conv2d(channels=8, kernel=(3, 2), init="he_normal"), specs.RmsNorm(), Mine(gain=2)]
spec = ModelSpec(
    preprocessors=[specs.Normalize(keys=["a"]), "normalize"],
    encoder=specs.MultiInput(inputs={"a": specs.Stack(layers=layers), "b": "ignore"}, hidden=64),
    memory=specs.Lstm(size=32),
    head=specs.ActorCritic(hidden=[64], distribution=specs.Beta(), init=specs.Initializer(gain=2)),
    value_tower=specs.ValueTower(encoder=specs.Set(attention={"heads": 2})),
    aux={"depth": specs.AuxDense(size=3), "trunk": "features"},
)
spec = ModelSpec(encoder={"type": "mlp", "hidden": [64]}, head=None, value_tower="separate", freeze=("encoder",))
width: int = specs.Mlp(hidden=[64]).hidden[0]
model = twinrl.build(ModelSpec(**spec.to_dict()), Discrete(2), Discrete(2), "pytorch")
twinrl.export(twinrl.convert(model, "tf"), "m.onnx", "onnx")
twinrl.testing.assert_parity(twinrl.load("m", backend=None))
print(twinrl.summary(model))
"""
MISTAKES = [
    "specs.Mlp(hiden=[64])",
    "specs.Mlp(activation='rleu')",
    "specs.Dense()",
    "specs.Set(pool='average')",
    "specs.Gaussian(log_std='learned')",
    "ModelSpec(encodr='mlp')",
    "ModelSpec(encoder=specs.Lstm())",
    "ModelSpec(value_tower='seperate')",
    "twinrl.build({}, Discrete(2), Discrete(2), backend='troch')",
    "twinrl.load('m', 'troch')",
    "twinrl.convert(model, 'troch')",
    "twinrl.train({}, 'troch')",
    "twinrl.offline.train('log.csv', backend='troch')",
    "twinrl.import_sb3('a.zip', backend='troch')",
    "twinrl.export(model, 'm', 'onxx')",
]


def test_the_classes_mean_what_their_names_do_in_a_mapping():
    head = specs.Policy(distribution=specs.SquashedGaussian(log_std="free"))
    typed = build(twinrl.ModelSpec(encoder=specs.Mlp(hidden=[3]), head=head), action_space=BOUNDED)
    written = {
        "encoder": {"type": "mlp", "hidden": [3]},
        "head": {"type": "policy", "distribution": {"type": "squashed_gaussian", "log_std": "free"}},
    }
    assert typed.spec == build(written, action_space=BOUNDED).spec
    assert pickle.loads(pickle.dumps(specs.Beta())).to_dict() == {"type": "beta"}
    with pytest.raises(twinrl.SpecError, match="Did you mean 'log_std'"):
        specs.Gaussian(logstd="free")


def test_every_built_in_has_a_class_and_the_stub_is_current():
    classes = [getattr(specs, name) for name in specs.__all__]
    covered = {getattr(cls, "distribution", cls) for cls in classes}
    assert {cls for registry in REGISTRIES for cls in registry.builtin.values()} <= covered
    written, current = (
        ast.dump(ast.parse(text)) for text in (spec_stubs.FILE.read_text(), spec_stubs.stub())
    )
    assert written == current, "run: python -m ci.spec_stubs"


def test_the_hand_written_types_are_current():
    source = ast.parse(inspect.getsource(twinrl.ModelSpec))
    constructor = next(node for node in ast.walk(source) if getattr(node, "name", "") == "__init__")
    assert [argument.arg for argument in constructor.args.kwonlyargs] == list(twinrl.ModelSpec.model_fields)
    assert set(map(backends.resolve, typing.get_args(twinrl.BackendName))) == {"torch", "tf", "jax", "numpy"}
    assert set(map(formats.format_name, typing.get_args(formats.FormatName))) == set(formats.FORMATS)


@pytest.mark.slow
def test_mypy_passes_a_good_program_and_marks_each_mistake(tmp_path):
    subprocess.run([ROOT / "ci" / "assemble", tmp_path], check=True)
    (tmp_path / "good.py").write_text(GOOD)
    header = "import twinrl; from good import Discrete, model; from twinrl import ModelSpec, specs"
    (tmp_path / "bad.py").write_text("\n".join([header, *MISTAKES]))
    options = ["--config-file", ROOT / "pyproject.toml", "--follow-imports=silent", "--implicit-reexport"]
    command = [sys.executable, "-m", "mypy", *options, "good.py", "bad.py"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    marked = set(re.findall(r"^(\S+):(\d+): error", out, re.MULTILINE))
    assert marked == {("bad.py", str(line)) for line in range(2, len(MISTAKES) + 2)}, out

"""Specs as people type them."""

import json

import pytest
from gymnasium import spaces

import twinrl
from tests.models import IMAGE, THREE, VECTOR
from twinrl import ModelSpec, SpecError

CLEAN = "encoder: {type: mlp, hidden: [100000, 8], activation: relu}\nhead: {type: q, sigma0: 0.0003}\n"


@pytest.mark.parametrize(
    "content",
    [
        b"encoder: {type: MLP, hidden: [1e5, 8], activation: ReLU}\nhead: {type: Q, sigma0: 3e-4}",
        b"Encoder: {Type: mlp, Hidden: ['1e5', 8.0], activation: relu}\nhead: {type: q, sigma0: '3e-4'}",
        ("# é\n\n" + CLEAN).replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(" ", "\u00a0").encode(),
        ("# é\n" + CLEAN).encode("utf-16"),
        ("# é\n" + CLEAN).encode("cp1252"),
    ],
)
def test_other_spellings_give_the_clean_spec(tmp_path, content):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "typed.yaml").write_bytes(content)
    assert ModelSpec.read(tmp_path / "typed.yaml") == ModelSpec.read(tmp_path / "clean.yaml")


def test_an_empty_file_is_the_empty_spec_and_json_round_trips(tmp_path):
    (tmp_path / "empty.yaml").write_text("# nothing\n")
    assert ModelSpec.read(tmp_path / "empty.yaml") == ModelSpec()
    resolved = twinrl.build({}, IMAGE, VECTOR, "numpy").spec
    (tmp_path / "spec.json").write_text(json.dumps(resolved.to_dict()))
    assert ModelSpec.read(tmp_path / "spec.json") == resolved


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "m.yaml",
            "head: {type: q, duelling: true}",
            r"m.yaml: head: unknown key 'duelling'. Did you mean 'dueling'\?",
        ),
        ("m.yaml", "head: {type: q}\nhead: null", 'line 2: the key "head" is given twice'),
        ("m.json", '{"head": null, "head": null}', "the key 'head' is given twice"),
        ("m.yaml", "head: {type: q, noisy: true, Noisy: false}", "'noisy' is given twice"),
        ("m.yaml", "head: {type: q, num_atoms: 51, v_min: 10, v_max: -10}", "v_min .10. must be below"),
        ("m.yaml", "encoder: {type: mlp, hidden: [1000000, 1000000]}", "1,000,010,000,004 parameters"),
        ("m.yaml", "encoder: {type: mlp, hidden: [64, 0]}", r"encoder.hidden\[1\]: expected greater"),
        ("m.yaml", "encoder: {type: mlp, hidden: [true]}", "expected a number, got true"),
        ("m.yaml", "encoder: {type: mlpp}", "Did you mean 'mlp'"),
        ("m.yaml", "encoder: {hidden: [4]}", "encoder: needs one `type`"),
        (
            "m.yaml",
            "encoder: {type: stack, layers: [relu, {type: dense}]}",
            r"layers\[1\].units: is required",
        ),
        (
            "m.yaml",
            "encoder: {type: stack, layers: [relu, {type: embedding, size: 2}]}",
            "must be the first layer",
        ),
        (
            "m.yaml",
            "encoder: {type: stack, layers: [{type: residual, layers: [{type: dense, units: 2}]}]}",
            "added",
        ),
        (
            "m.yaml",
            "encoder: {type: stack, layers: [{type: leaky_relu, slope: 0.2}]}",
            r"layers\[0\]: the activation leaky_relu takes no options, but got 'slope'. Its slope .* is 0.01",
        ),
        (
            "m.yaml",
            "encoder: {type: stack, layers: [{Type: ELU, alpha: 2}]}",
            "the activation elu takes no options, but got 'alpha'",
        ),
        (
            "m.yaml",
            "encoder: {type: mlp, activation: {type: leaky_relu, slope: 0.2}}",
            "encoder.activation: the activation leaky_relu takes no options",
        ),
        ("m.yaml", "encoder: {type: mlp, activation: {type: relu}}", "as in `activation: relu`"),
        ("m.yaml", "encoder: {type: stack, layers: [leaky_rleu]}", "Did you mean 'leaky_relu'"),
        ("m.yaml", "encoder: cnn", "a cnn needs one image"),
        ("m.yaml", "head: {type: policy}\nvalue_tower: separate", "needs a head with a value"),
        ("m.yaml", "head: {distribution: gaussian}", "head.distribution: a Gaussian needs a Box"),
        ("m.yaml", "head: {type: q, output_layer: false}", "must give 3 scores, but it gives 64"),
        ("m.yaml", "memory: {type: gtrxl, size: 10, heads: 4}", "do not divide"),
        ("m.yaml", "freeze: [encodr]", "Did you mean 'encoder'"),
        ("m.yaml", "mask_key: legal", "mask_key: 'legal' names a part"),
        ("m.yaml", "- 1", "expected keys and values"),
        ("m.yaml", "a: [", "not valid YAML"),
        ("m.yaml", "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("m.yaml", ALIASES, "more than 100,000 values"),
        ("m.yaml", "a: &a [*a]", "nested more than 100"),
        ("m.yaml", "a: " + "[" * 500 + "]" * 500, "nested more than 100"),
        ("m.json", "[" * 50_000, "nested more than 100"),
        ("m.yaml", "#" * 2**21, "over the limit"),
    ],
    ids=lambda value: value[:40],
)
def test_a_wrong_spec_gets_its_place_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(twinrl.TwinRLError, match=message) as caught:
        twinrl.build(tmp_path / name, VECTOR, THREE, "numpy")
    assert isinstance(caught.value, ValueError)
    assert name in str(caught.value)


def test_a_kernel_that_does_not_fit_is_placed_as_it_was_written():
    spec = {"encoder": {"type": "cnn", "filters": [[4, 3, 2], [4, 3, 2], [4, 3, 1]]}}
    with pytest.raises(SpecError, match=r"encoder.filters\[2\]: a 3x3 kernel does not fit the 2x2 image"):
        twinrl.build(spec, spaces.Box(0, 1, (11, 11, 1)), THREE, "numpy")


@pytest.mark.parametrize("preprocessor", ["normalize", {"type": "scale_features", "columns": [{}, {}]}])
def test_an_embedding_blames_the_preprocessor_that_made_floats(preprocessor):
    encoder = {"type": "stack", "layers": [{"type": "embedding", "size": 2}]}
    indices = spaces.Box(0, 9, (2,), int)
    with pytest.raises(
        SpecError, match=r"floats reach it\. A preprocessor such as normalize or scale_features"
    ):
        twinrl.build({"preprocessors": [preprocessor], "encoder": encoder}, indices, THREE, "numpy")


def test_a_spec_is_frozen_and_its_constructor_raises_twinrl_errors():
    with pytest.raises(ValueError, match="frozen"):
        ModelSpec().value_tower = "separate"
    with pytest.raises(SpecError, match="value_tower"):
        ModelSpec(value_tower="both")


def test_a_spec_is_frozen():
    with pytest.raises(twinrl.SpecError, match=r"replace\(memory=\.\.\.\)"):
        twinrl.ModelSpec().memory = "lstm"


def test_the_place_of_a_wrong_key_is_the_key():
    with pytest.raises(twinrl.SpecError, match=r"^mask_key: expected"):
        twinrl.ModelSpec.read({"mask_key": 1.5})

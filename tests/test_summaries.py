"""`twinrl.summary`, and a printed model."""

from xml.etree import ElementTree

from gymnasium import spaces

import twinrl
from tests.models import THREE, VECTOR, build

LAYERS = [
    {"type": "dense", "units": 3, "activation": "mish"},
    "rms_norm",
    "selu",
    {"type": "dense", "units": 2},
]
SPEC = {
    "encoder": {"type": "stack", "layers": LAYERS},
    "head": {"type": "q", "hidden": [5], "activation": "gelu", "layer_norm": True},
}


def texts_in(summary):
    root = ElementTree.fromstring(summary._repr_html_())
    assert {node.tag.rpartition("}")[2] for node in root.iter()} == {
        "div",
        "svg",
        "rect",
        "text",
        "path",
        "polygon",
    }
    return [" ".join(node.text.split()) for node in root.iter() if node.text]


def test_each_activation_stands_with_the_layer_that_it_follows():
    layers = twinrl.summary(build(SPEC)).to_dict()["layers"]
    assert [(row["type"], row["activation"], row["parameters"]) for row in layers] == [
        ("dense", "mish", 15),
        ("rms_norm", None, 3),
        ("activation", "selu", 0),
        ("dense", None, 8),
        ("dense", None, 15),
        ("layer_norm", "gelu", 10),
        ("dense", None, 18),
    ]


def test_every_backend_shows_the_activations(backend):
    model = build(SPEC, backend=backend)
    assert str(twinrl.summary(model)) == str(twinrl.summary(build(SPEC)))
    assert str(twinrl.summary(model)).endswith("69 parameters, of which 69 learn.")
    for text in (str(model), repr(model), str(twinrl.summary(model))):
        assert all(name in text for name in ("mish", "selu", "gelu"))


def test_the_diagram_shows_inputs_towers_and_outputs():
    spec = {"privileged": ["contacts"], "mask_key": "legal", "memory": "gru", "aux": {"trunk": "features"}}
    space = spaces.Dict(contacts=VECTOR, joints=VECTOR, legal=spaces.MultiBinary(3))
    texts = texts_in(twinrl.summary(build(spec, space, THREE)))
    assert texts[:4] == ["observation", "obs.joints Box (4,)", "privileged", "obs.contacts Box (4,)"]
    assert {
        "tower",
        "value tower",
        "obs.legal MultiBinary (3,)",
        "dist_inputs",
        "value",
        "state",
        "trunk",
    } <= set(texts)


def test_a_users_names_stay_text():
    class Odd(twinrl.Layer):
        def build(self, scope, shape):
            return lambda call, x: x, shape

    twinrl.register_layer("<b>odd</b> & \x1b[31m", Odd)
    summary = twinrl.summary(build({"encoder": {"type": "stack", "layers": [Odd]}}))
    assert any("<b>odd</b> & \\x1b[31m" in text for text in texts_in(summary))
    assert "\x1b" not in str(summary)


def test_a_noisy_layers_activation_is_on_its_own_row():
    model = build({"head": {"type": "q", "hidden": [5], "noisy": True, "activation": "elu"}})
    rows = twinrl.summary(model).to_dict()["layers"]
    assert [row["name"] for row in rows if row["activation"] == "elu"] == ["head.q.hidden.0"]

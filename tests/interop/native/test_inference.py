"""Without a spec, the model follows from what the network computes."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from gymnasium import spaces
from keras import layers as L
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F

import twinrl
from tests.interop.native.networks import Function, KerasFunction, impala_block, output, sample, trained

VECTOR = spaces.Box(-3, 3, (6,))
CHW = spaces.Box(0, 255, (3, 10, 12), np.uint8)
HWC = spaces.Box(0, 255, (10, 12, 3), np.uint8)
THREE = spaces.Discrete(3)
PARTS = spaces.Dict(a=VECTOR, b=spaces.Discrete(4), c=spaces.Box(-1, 1, (2, 2)))


def around(function):
    """Two linear layers with `function` between them, declared in the other order."""
    return Function(lambda self, x: self.out(function(self.fc(x))), out=nn.Linear(8, 3), fc=nn.Linear(6, 8))


def keras_around(function):
    return KerasFunction(lambda self, x: self.out(function(self.fc(x))), out=L.Dense(3), fc=L.Dense(8))


def scaled(*layers, permute=None):
    def forward(self, x):
        return self.net((x.permute(permute) if permute else x).float() / 255)

    return Function(forward, net=nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3)))


def sequential(*layers):
    return keras.Sequential([*layers, L.Flatten(), L.Dense(3)])


def functional():
    x = keras.Input(HWC.shape)
    y = L.Conv2D(4, 3, padding="same")(x / 127.5 - 1)
    y = y + L.Conv2D(4, 3, padding="same")(keras.ops.silu(y))
    return keras.Model(x, L.Dense(3)(L.GlobalAveragePooling2D()(y)))


def joined_parts(self, obs):
    return self.fc(torch.cat([obs["c"].flatten(1), F.one_hot(obs["b"].long(), 4).float(), obs["a"]], 1))


# For each case: the space, what makes the network, and the types of the encoder's layers.
CASES = {
    "functional tanh": (VECTOR, lambda: around(torch.tanh), "dense"),
    "in place": (VECTOR, lambda: around(lambda x: x.relu_()), "dense"),
    "swish by hand": (VECTOR, lambda: around(lambda x: x * torch.sigmoid(x)), "dense"),
    "mish by hand": (VECTOR, lambda: around(lambda x: x * torch.tanh(F.softplus(x))), "dense"),
    "a slope": (VECTOR, lambda: around(nn.LeakyReLU(0.2)), "dense leaky"),
    "tanh gelu": (VECTOR, lambda: around(nn.GELU("tanh")), "dense"),
    "view_as": (VECTOR, lambda: around(lambda x: x.flatten().relu().view_as(x)), "dense"),
    "relu6": (VECTOR, lambda: around(F.relu6), "dense"),
    "a far cap": (VECTOR, lambda: around(lambda x: x.clamp(0, 1e6)), "dense clip"),
    "norms": (
        VECTOR,
        lambda: nn.Sequential(
            nn.Linear(6, 8, bias=False),
            nn.BatchNorm1d(8, eps=1e-2),
            nn.Dropout(0.2),
            nn.LayerNorm(8, eps=0.1, elementwise_affine=False),
            nn.RMSNorm(8),
            nn.Linear(8, 3),
        ),
        "dense batch_norm dropout layer_norm rms_norm",
    ),
    "matmul": (
        VECTOR,
        lambda: Function(
            lambda self, x: torch.tanh(x[:, 1:5] @ self.w + self.b),
            w=nn.Parameter(torch.zeros(4, 3)),
            b=nn.Parameter(torch.zeros(3)),
        ),
        "slice dense",
    ),
    "weight norm": (
        VECTOR,
        lambda: nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)), nn.SELU(), nn.Linear(4, 3)
        ),
        "dense",
    ),
    "joined heads": (
        VECTOR,
        lambda: Function(
            lambda self, x: torch.cat([self.a(x), self.b(x)], -1), b=nn.Linear(6, 1), a=nn.Linear(6, 2)
        ),
        "",
    ),
    "padding": (
        CHW,
        lambda: scaled(nn.Conv2d(3, 4, 3, 2, padding=1), nn.ReLU(), nn.Conv2d(4, 2, (2, 3), padding="same")),
        "conv2d conv2d",
    ),
    "impala": (
        HWC,
        lambda: scaled(
            nn.Conv2d(3, 4, 3, padding=1), nn.MaxPool2d(3, 2, 1), impala_block(4), permute=(0, 3, 1, 2)
        ),
        "conv2d max_pool residual",
    ),
    "swapped sides": (HWC, lambda: scaled(nn.Conv2d(3, 4, (2, 3)), permute=(0, 3, 2, 1)), "transpose conv2d"),
    "pools and norms": (
        CHW,
        lambda: scaled(
            nn.ZeroPad2d((1, 0, 2, 1)),
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.GroupNorm(2, 4, 1e-3),
            nn.AdaptiveAvgPool2d((3, 2)),
            nn.LayerNorm((4, 3, 2)),
        ),
        "conv2d batch_norm max_pool group_norm avg_pool reshape reshape layer_norm",
    ),
    "lidar": (
        spaces.Box(0, 9, (20,)),
        lambda: Function(
            lambda self, x: self.out(F.max_pool1d(self.conv(x.unsqueeze(1)), 2).mean(-1)),
            conv=nn.Conv1d(1, 4, 5, 2, padding=2),
            out=nn.Linear(4, 3),
        ),
        "reshape conv1d reshape max_pool reshape reduce",
    ),
    "embedding": (
        spaces.Discrete(5, start=2),
        lambda: Function(
            lambda self, x: self.out(self.table(x.long())), table=nn.Embedding(9, 4), out=nn.Linear(4, 3)
        ),
        "as_number embedding",
    ),
    "parts": (PARTS, lambda: Function(joined_parts, fc=nn.Linear(14, 3)), "reshape concat"),
    "keras gelu": (VECTOR, lambda: keras_around(keras.activations.gelu), "dense"),
    "keras tanh gelu": (VECTOR, lambda: keras_around(lambda x: tf.nn.gelu(x, True)), "dense"),
    "keras tf.function": (
        VECTOR,
        lambda: keras_around(tf.function(lambda x: tf.nn.silu(x[:, ::-1]))),
        "dense take activation",
    ),
    "keras sequential": (
        HWC,
        lambda: sequential(
            L.Rescaling(1 / 255),
            L.ZeroPadding2D(1),
            L.Conv2D(4, 3, strides=2),
            L.BatchNormalization(),
            L.ReLU(max_value=2.0),
            L.MaxPooling2D(2, padding="same"),
            L.GroupNormalization(2),
            L.Dense(5, activation="elu"),
            L.AveragePooling2D(2, 1, padding="same"),
            L.Dropout(0.1),
            L.LayerNormalization(),
        ),
        "conv2d batch_norm clip max_pool group_norm dense avg_pool dropout layer_norm",
    ),
    "keras permute": (
        CHW,
        lambda: sequential(L.Permute((2, 3, 1)), L.Rescaling(0.01), L.Conv2D(2, 3), L.Permute((3, 1, 2))),
        "rescale conv2d",
    ),
    "keras channels first": (
        CHW,
        lambda: sequential(L.Rescaling(1 / 255), L.Conv2D(2, 3, data_format="channels_first")),
        "conv2d",
    ),
    "keras series": (
        spaces.Box(-1, 1, (9, 2)),
        lambda: sequential(L.Conv1D(3, 3, padding="causal", activation="mish"), L.RMSNormalization()),
        "conv1d rms_norm",
    ),
    "keras functional": (HWC, functional, "rescale conv2d residual reduce"),
}


def make(space, factory):
    network = factory()
    obs = sample(space)
    output(network, obs)
    return trained(network, obs), obs


@pytest.mark.parametrize("name", CASES)
def test_the_model_computes_what_the_network_does(name, tmp_path, request):
    if name == "keras channels first" and keras.__version__.startswith("3.12."):
        reason = "without oneDNN, this Keras cannot run the network at all"
        request.applymarker(
            pytest.mark.xfail(reason=reason, raises=tf.errors.UnimplementedError, strict=False)
        )
    space, factory, types = CASES[name]
    network, obs = make(space, factory)
    model, notes = twinrl.import_native(network, space, THREE, backend="numpy")
    assert (notes, [layer.type for layer in model.spec.encoder.layers]) == ([], types.split())
    twinrl.save(model, tmp_path / "m")
    found = twinrl.predict(twinrl.load(tmp_path / "m", "numpy"), obs)["dist_inputs"]
    assert_allclose(found, output(network, obs), atol=2e-5)


def test_a_torchscript_module_is_followed_too():
    network, obs = make(
        CHW, lambda: nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))
    )
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(network)
    model, _ = twinrl.import_native(scripted, CHW, THREE, backend="numpy")
    assert_allclose(twinrl.predict(model, obs)["dist_inputs"], output(network, obs), atol=1e-4)


def test_a_last_softmax_becomes_the_distribution():
    network, obs = make(VECTOR, lambda: keras.Sequential([L.Dense(3, activation="softmax")]))
    model, notes = twinrl.import_native(network, VECTOR, THREE, backend="numpy")
    logits = twinrl.predict(model, obs)["dist_inputs"]
    assert_allclose(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), output(network, obs), atol=1e-6)
    assert "softmax is left out" in notes[0]


def test_a_dueling_network_gets_a_dueling_head():
    def dueling(self, x):
        x = self.trunk(x)
        advantages = self.a(self.a_hidden(x))
        return self.v(self.v_hidden(x)) + (advantages - tf.reduce_mean(advantages, axis=1, keepdims=True))

    hidden = {name: L.Dense(8, activation="relu") for name in ("v_hidden", "a_hidden", "trunk")}
    network, obs = make(VECTOR, lambda: KerasFunction(dueling, v=L.Dense(1), a=L.Dense(3), **hidden))
    model, _ = twinrl.import_native(network, VECTOR, THREE, head="q", backend="numpy")
    assert (model.spec.head.dueling, model.spec.head.hidden, model.spec.value_tower) == (True, (8,), "shared")
    assert_allclose(twinrl.predict(model, obs)["q_values"], output(network, obs), atol=1e-5)


def mlp(*sizes):
    layers = [layer for size in sizes for layer in (nn.LazyLinear(size), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize(
    ("shares", "own", "tower", "is_untied"),
    [
        (True, lambda: mlp(1), "shared", False),
        (True, lambda: mlp(7, 1), "shared", False),
        (True, lambda: nn.Sequential(nn.LayerNorm(5), mlp(1)), "its own", True),
        (False, lambda: mlp(1), "separate", False),
    ],
)
def test_a_value_shares_what_the_source_shares(shares, own, tower, is_untied):
    trunks = [nn.Sequential(nn.Linear(6, 5), nn.ReLU()) for _ in range(2)]
    network, obs = make(VECTOR, lambda: nn.Sequential(trunks[0], mlp(3)))
    value, _ = make(VECTOR, lambda: nn.Sequential(trunks[0 if shares else 1], own()))
    model, notes = twinrl.import_native(network, VECTOR, THREE, value=value, backend="numpy")
    found = model.spec.value_tower
    assert (found if isinstance(found, str) else "its own", bool(notes)) == (tower, is_untied)
    assert_allclose(twinrl.predict(model, obs)["value"], output(value, obs)[:, 0], atol=1e-5)


def test_a_second_output_is_the_value():
    def both(self, x):
        x = self.trunk(x).relu()
        return self.pi(x), self.v(x).squeeze(-1)

    network = trained(Function(both, trunk=nn.Linear(6, 4), pi=nn.Linear(4, 3), v=nn.Linear(4, 1)))
    model, _ = twinrl.import_native(network, VECTOR, THREE, backend="numpy")
    obs = sample(VECTOR)
    assert_allclose(twinrl.predict(model, obs)["value"], network(torch.tensor(obs))[1].detach(), atol=1e-5)


def test_outputs_in_parts_are_joined():
    def parts(first, second):
        return Function(lambda self, x: (self.a(x), self.b(x)), b=nn.Linear(6, second), a=nn.Linear(6, first))

    network, obs = parts(2, 1), sample(VECTOR)
    model, _ = twinrl.import_native(network, VECTOR, spaces.MultiBinary(3), backend="numpy")
    expected = torch.cat(network(torch.tensor(obs)), 1).detach()
    assert_allclose(twinrl.predict(model, obs)["dist_inputs"], expected, atol=1e-5)


def test_a_layer_that_runs_twice_is_noted():
    network = Function(
        lambda self, x: self.out(self.fc(self.fc(x).relu())), fc=nn.Linear(6, 6), out=nn.Linear(6, 3)
    )
    assert "runs twice" in twinrl.import_native(network, VECTOR, THREE, backend="numpy")[1][0]


def overwrite(x):
    x[:, :2] = 0
    return x


def fill(x):
    filled = torch.zeros(len(x), 8)
    filled[:, :2] = x[:, :2]
    return filled


@pytest.mark.parametrize(
    ("space", "factory", "message"),
    [
        (VECTOR, lambda: around(torch.atan), "no layer for atan after fc"),
        (VECTOR, lambda: around(lambda x: x.sort(1)[0]), "no layer for sort after fc"),
        (VECTOR, lambda: around(lambda x: x * x.max(1, keepdim=True)[1]), "no layer for max after fc"),
        (
            VECTOR,
            lambda: nn.Sequential(nn.Linear(6, 3), nn.Softshrink()),
            "1: twinrl has no layer for softshrink",
        ),
        (VECTOR, lambda: around(lambda x: F.dropout(x)), "dropout with training=True"),
        (
            VECTOR,
            lambda: around(lambda x: x / 2 if x.max() > 1e9 else x),
            "a branch on the values.* gt after fc",
        ),
        (VECTOR, lambda: around(lambda x: x / 2 if x.tolist()[0][0] > 1e9 else x), "a branch on the values"),
        (VECTOR, lambda: around(lambda x: x.gather(1, (x > 0).long())), "gather with indices that depend"),
        (VECTOR, lambda: around(lambda x: x - x.mean(0)), "mean after fc mixes the rows of a batch"),
        (VECTOR, lambda: around(lambda x: x.flip(0)), "flip after fc mixes the rows of a batch"),
        (VECTOR, lambda: around(lambda x: x @ x.T @ x), "mixes the rows of a batch"),
        (VECTOR, lambda: around(lambda x: x + torch.arange(len(x))[:, None]), "add after fc mixes the rows"),
        (VECTOR, lambda: around(overwrite), "a write into a part of a tensor"),
        (VECTOR, lambda: around(fill), "no layer for copy|a write into a part of a tensor"),
        (CHW, lambda: scaled(nn.Unflatten(1, (1, 3)), nn.Conv3d(1, 2, 2)), r"net\.1: .*a 3D kernel"),
        (CHW, lambda: scaled(nn.AdaptiveMaxPool2d(7)), r"net\.0: .*unequal sizes"),
        (VECTOR, lambda: keras_around(tf.math.atan), "no layer for Atan"),
        (
            VECTOR,
            lambda: keras_around(lambda x: x / 2 if tf.reduce_max(x) > 1e9 else x),
            "a branch on the values",
        ),
        (
            VECTOR,
            lambda: keras_around(lambda x: tf.cond(x[0, 0] > 1e9, lambda: -x, lambda: x)),
            "a branch on the values",
        ),
        (HWC, lambda: sequential(L.Conv2DTranspose(2, 3, name="up")), "up: .*Conv2DBackpropInput"),
        (spaces.Box(0, 1, (4, 2)), lambda: sequential(L.GRU(3, name="cell")), "cell is a memory"),
    ],
)
def test_what_twinrl_lacks_is_refused_by_name(space, factory, message):
    network, _ = make(space, factory)
    with pytest.raises(NotImplementedError, match=message):
        twinrl.import_native(network, space, THREE, backend="numpy")


def test_a_network_that_depends_on_the_number_of_rows_is_refused():
    network, _ = make(VECTOR, lambda: around(lambda x: x / len(x)))
    with pytest.raises(twinrl.TwinRLError, match="would differ"):
        twinrl.import_native(network, VECTOR, THREE, backend="numpy")

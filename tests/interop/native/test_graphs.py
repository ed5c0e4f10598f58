"""Networks with branches are imported with no spec, and stay whole: on each backend, in a file, and in training."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from ai_edge_litert.interpreter import Interpreter
from gymnasium import spaces
from keras import layers as L
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F

import twinrl
from tests.interop.native.networks import Function, KerasFunction, output, sample, trained

THREE = spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (3, 8, 8), np.uint8)
SERIES = spaces.Box(-2, 2, (5, 4))
TOKENS = spaces.Dict(tokens=SERIES, exists=spaces.MultiBinary(5))
ROBOT = spaces.Dict(camera=IMAGE, joints=spaces.Box(-1, 1, (4,)), task=spaces.Discrete(3, start=1))


class Transformer(nn.Module):
    """torch's own encoder, with a class token, learned positions and a padding mask."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embed = nn.Linear(4, 8)
        self.token = nn.Parameter(torch.zeros(1, 1, 8))
        self.places = nn.Parameter(torch.zeros(6, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)

    def forward(self, obs):
        x = self.embed(obs["tokens"])
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.places
        exists = F.pad(obs["exists"], (1, 0), value=1).bool()
        x = self.encoder(x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=~exists)
        x = x if self.batch_first else x.transpose(0, 1)
        return (x * exists[..., None]).sum(1) / exists.sum(1, keepdim=True)


class InvertedResidual(nn.Module):
    """A block of MobileNetV3, with squeeze-and-excite."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, 2, 1)
        self.expand = nn.Sequential(
            nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Hardswish(inplace=True)
        )
        self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
        squeeze = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 2, 1), nn.ReLU()]
        self.excite = nn.Sequential(*squeeze, nn.Conv2d(2, 8, 1), nn.Hardsigmoid())
        self.project = nn.Conv2d(8, 4, 1, groups=2)

    def forward(self, obs):
        x = self.stem(obs / 255)
        wide = self.depthwise(self.expand(x))
        y = self.project(self.excite(wide) * wide)
        y += x
        return y.mean((2, 3))


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.ReLU(), nn.Flatten())
        self.body = nn.Sequential(nn.Linear(4, 5), nn.Tanh())
        self.task = nn.Embedding(4, 2)
        self.join = nn.Linear(25, 6)

    def forward(self, obs):
        parts = self.eye(obs["camera"] / 255), self.body(obs["joints"]), self.task(obs["task"].long())
        return self.join(torch.cat(parts, 1)).relu()


def keras_attention(**options):
    inputs = {key: keras.Input(part.shape, name=key) for key, part in TOKENS.items()}
    x = L.Dense(6)(inputs["tokens"])
    visible = keras.ops.expand_dims(inputs["exists"] > 0, 1)
    attended = L.MultiHeadAttention(2, 3, **options)(
        x, x, attention_mask=visible, use_causal_mask=bool(options)
    )
    x = L.LayerNormalization()(L.Add()([x, attended]))
    return keras.Model(inputs, L.GlobalAveragePooling1D()(L.Dense(4, activation="gelu")(x)))


BACKBONES = {
    "transformer": (TOKENS, Transformer),
    "inverted residual": (IMAGE, InvertedResidual),
    "two branches": (ROBOT, TwoBranches),
    "keras attention": (TOKENS, keras_attention),
}


def imported(space, network, backend="numpy", **options):
    """Return the model of a backbone with random weights, the notes, a batch, and what the source gives for that."""
    obs = sample(space, rows=7)
    trained(network, obs)
    model, notes = twinrl.import_native(network, space, THREE, **{"head": None} | options, backend=backend)
    return model, notes, obs, output(network, obs).reshape(7, -1)


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_matches_its_source_on_each_framework_and_in_litert(name, tmp_path):
    space, make = BACKBONES[name]
    network = make()
    model, notes, obs, expected = imported(space, network, "torch")
    assert (notes, model.spec.encoder.type, model.spec.head) == ([], "graph", None)
    assert "take" not in {layer.type for layer in model.spec.encoder.layers}
    assert_allclose(twinrl.predict(model, obs)["features"], expected, atol=2e-5)

    twinrl.save(model, tmp_path / "model")
    twin = twinrl.load(tmp_path / "model", "tf")
    assert_allclose(twin(obs)["features"], expected, atol=2e-5)

    done = twinrl.export(twin, tmp_path / "model.tflite", "litert")
    named = {f"obs_{key}": x for key, x in obs.items()} if isinstance(obs, dict) else {"obs": obs}
    feed = {port: x.astype(done.inputs[port][0]) for port, x in named.items()}
    found = Interpreter(model_path=str(done.path)).get_signature_runner()(**feed)
    assert_allclose(found["features"], expected, atol=2e-5)

    assert twinrl.check_parity(network, model).ok

    # Every weight of the source is one of the model's, and trains.
    own = network.parameters() if isinstance(network, nn.Module) else network.trainable_weights
    assert sum(x.numel() for x in model.parameters() if x.requires_grad) == sum(np.prod(x.shape) for x in own)
    model(obs)["features"].square().sum().backward()
    assert all(x.grad is not None for x in model.parameters())


def test_layers_keep_their_names_and_convolutions_need_no_transposes():
    model, *_ = imported(IMAGE, InvertedResidual())
    layers = model.spec.encoder.layers
    assert {"stem", "expand_0", "expand_1", "depthwise", "excite_3"} <= {layer.name for layer in layers}
    assert not {"transpose", "reshape"} & {layer.type for layer in layers}


@pytest.mark.slow
def test_a_run_starts_its_encoder_from_a_backbone_and_trains_it(tmp_path):
    def forward(self, x):
        return self.norm(self.a(x).tanh() * self.b(x).sigmoid() * self.gain)

    layers = {
        "a": nn.Linear(4, 6),
        "b": nn.Linear(4, 6),
        "norm": nn.LayerNorm(6),
        "gain": nn.Parameter(torch.ones(6)),
    }
    backbone, *_ = imported(spaces.Box(-5, 5, (4,)), Function(forward, **layers))
    twinrl.save(backbone, tmp_path / "backbone")
    first = twinrl.get_weights(backbone)
    for index, init in enumerate(({"only": ["encoder"]}, {})):
        config = {"env": "CartPole-v1", "steps": 2048, "algorithm": "ppo", "evaluation": False}
        config["init"] = {"from": str(tmp_path / "backbone"), **init}
        model = twinrl.train(config, "torch", tmp_path / f"run{index}", progress=False)
        assert (model.spec.encoder, model.spec.preprocessors) == (backbone.spec.encoder, ())
        weights = twinrl.get_weights(model)
        assert all(0 < np.abs(weights[name] - x).max() < 0.1 for name, x in first.items())


def function(forward, **layers):
    return lambda: Function(forward, **{name: make() for name, make in layers.items()})


def plain(forward):
    """A function of a series `[B, 5, 4]`, after a layer so that its values are no plain inputs."""
    return SERIES, function(lambda self, x: forward(self.fc(x)), fc=lambda: nn.Linear(4, 4))


def keras_plain(forward):
    return SERIES, lambda: KerasFunction(lambda self, x: forward(self.fc(x)), fc=L.Dense(4))


def on_images(*layers):
    return IMAGE, function(lambda self, x: self.net(x / 255), net=lambda: nn.Sequential(*layers))


def keras_on_images(*layers):
    return spaces.Box(-1, 1, (7, 8, 4)), lambda: keras.Sequential(layers)


def by_hand(self, obs):
    x = obs["tokens"]
    q, k, v = self.qkv(x).reshape(len(x), 5, 3, 2, 3).permute(2, 0, 3, 1, 4)
    scores = torch.einsum("bhld,bhsd->bhls", q, k) / 3**0.5
    scores = scores.masked_fill(obs["exists"][:, None, None] == 0, -1e9)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def cross_attention(self, obs):
    queries = self.queries.repeat(len(obs["tokens"]), 1, 1)
    return self.attention(queries, obs["tokens"], obs["tokens"], key_padding_mask=obs["exists"] == 0)[0]


def frames(self, x):
    features = self.conv(x.reshape(-1, 1, 8, 8) / 255).relu().flatten(1)
    return self.fc(features).reshape(len(x), -1)


def lowest_mask(self, obs):
    bias = (1 - obs["exists"][:, None, None]) * torch.finfo(torch.float32).min
    x = obs["tokens"][:, None]
    return F.scaled_dot_product_attention(x, x, x, bias)


WORDS = spaces.Box(0, 6, (5,), np.int64)
CASES = {
    "time first": (TOKENS, lambda: Transformer(batch_first=False)),
    "attention by hand": (TOKENS, function(by_hand, qkv=lambda: nn.Linear(4, 18))),
    "a mask of the lowest float": (TOKENS, function(lowest_mask)),
    "causal attention": plain(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "frames in the batch": (
        IMAGE,
        function(frames, conv=lambda: nn.Conv2d(1, 2, 5), fc=lambda: nn.Linear(32, 2)),
    ),
    "words": (
        WORDS,
        function(
            lambda self, x: (
                (self.table(x.long()) * (x != 0)[..., None]).sum(1)
                / (x != 0).sum(1, keepdim=True).clamp(min=1e-9)
            ),
            table=lambda: nn.Embedding(7, 3),
        ),
    ),
    "numbers of a discrete space": (
        spaces.MultiDiscrete([3, 50]),
        function(lambda self, x: torch.cat([F.one_hot((x[:, 1] / 7).long(), 8), x], 1)),
    ),
    "matrices": (
        SERIES,
        function(
            lambda self, x: (
                torch.cat([self.left @ x, torch.einsum("bld,lde->ble", x, self.each)], 1) @ self.last
            ),
            left=lambda: nn.Parameter(torch.zeros(2, 5)),
            each=lambda: nn.Parameter(torch.zeros(5, 4, 4)),
            last=lambda: nn.Parameter(torch.zeros(4)),
        ),
    ),
    "gates": plain(
        lambda x: F.glu(x) * x[..., ::2].sin() + F.celu(x, 0.5)[..., 1:3] - F.logsigmoid(x)[..., :1]
    ),
    "norms by hand": plain(
        lambda x: (
            F.normalize(x, dim=1) + x * torch.rsqrt(x.var(-1, keepdim=True) + 1e-2) + x.logsumexp(1, True)
        )
    ),
    "extremes": plain(lambda x: torch.stack([x.amin(1), x.max(1)[0], x.cumsum(1)[:, 2], x.std(1)], 1)),
    "logic": plain(
        lambda x: torch.where((x > 0).any(1, True) & ~(x > 1), x, torch.add(x, x.roll(1, 2), alpha=2))
    ),
    "orders": plain(
        lambda x: (
            x.tril().flip(1).unfold(1, 2, 1).repeat(1, 1, 2, 1)[:, [2, 0]].mT.reshape(len(x), 8, 4)[:, 1]
        )
    ),
    "image layers": on_images(
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.PReLU(4),
        nn.PixelUnshuffle(2),
        nn.AvgPool2d(3, 1, 1),
        nn.ChannelShuffle(2),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=2),
        nn.ConstantPad2d(1, 0.5),
        nn.Conv2d(4, 2, 2, 3, dilation=2),
        nn.Softplus(2),
        nn.Softmax(1),
    ),
    "resizing": on_images(
        nn.Upsample((5, 11), mode="bilinear"),
        nn.ConvTranspose2d(3, 6, (3, 2), 2, padding=1, output_padding=(1, 0), groups=3, dilation=(1, 2)),
        nn.Upsample(scale_factor=0.7, mode="bicubic", align_corners=True),
        nn.Threshold(-0.2, -0.2),
        nn.AdaptiveAvgPool2d((3, 4)),
    ),
    "keras attention with dropout": (TOKENS, lambda: keras_attention(dropout=0.1)),
    "keras words": (
        WORDS,
        lambda: keras.Sequential([L.Embedding(7, 3, mask_zero=True), L.Dense(2), L.GlobalAveragePooling1D()]),
    ),
    "keras convolutions": keras_on_images(
        L.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="hard_swish"),
        L.DepthwiseConv2D(3, padding="same", dilation_rate=2),
        L.SeparableConv2D(4, 3, strides=2, padding="same", activation="softsign"),
        L.Conv2D(4, 2, dilation_rate=2, padding="same"),
        L.PReLU(shared_axes=[1, 2]),
        L.UpSampling2D(),
        L.Reshape((-1, 4)),
        L.Conv1D(2, 2, dilation_rate=3, padding="causal"),
    ),
    "keras functions": keras_plain(
        lambda x: tf.einsum(
            "...ld,...sd->...ls", tf.nn.l2_normalize(x, -1), tf.stack([x[:, 0], tf.reduce_min(x, 1)], 1)
        )
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_model_computes_what_the_network_does(name, tmp_path):
    space, make = CASES[name]
    model, notes, obs, expected = imported(space, make())
    twinrl.save(model, tmp_path / "model")
    found = twinrl.predict(twinrl.load(tmp_path / "model", "numpy"), obs)["features"]
    assert notes == []
    assert_allclose(found, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.slow
def test_a_row_for_which_the_source_gives_a_nan_is_noted():
    layers = {
        "attention": nn.MultiheadAttention(4, 2, batch_first=True),
        "queries": nn.Parameter(torch.zeros(1, 2, 4)),
    }
    model, notes, obs, expected = imported(TOKENS, Function(cross_attention, **layers))
    assert "gives a NaN for some observations" in notes[0]
    has_tokens = obs["exists"].any(1)
    assert_allclose(twinrl.predict(model, obs)["features"][has_tokens], expected[has_tokens], atol=2e-5)


def test_a_graph_shares_its_trunk_with_the_value():
    trunk = TwoBranches()
    policy = trained(nn.Sequential(trunk, nn.Linear(6, 3)))
    value = Function(lambda self, x: self.out(self.shared(x)), shared=trunk, out=nn.Linear(6, 1))
    model, notes = twinrl.import_native(policy, ROBOT, THREE, value=value, backend="numpy")
    assert (notes, model.spec.encoder.type, model.spec.value_tower) == ([], "graph", "shared")
    obs = sample(ROBOT)
    assert_allclose(twinrl.predict(model, obs)["value"], output(value, obs)[:, 0], atol=1e-5)


def test_of_several_outputs_the_features_are_found_by_name():
    network = Function(lambda self, x: {"last_hidden_state": x, "pooler_output": x.mean(1)})
    model, notes = twinrl.import_native(network, SERIES, THREE, head=None, backend="numpy")
    assert (model.plan.feature_size, notes) == (
        4,
        ["Function's output[last_hidden_state] is not carried over."],
    )

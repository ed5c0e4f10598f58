# Written by `python -m ci.spec_stubs`.
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import twinrl.core.distributions.autoregressive
import twinrl.core.distributions.choice
import twinrl.core.distributions.deterministic
import twinrl.core.distributions.gaussian
import twinrl.core.encoders.attention
import twinrl.core.encoders.graphs
import twinrl.core.encoders.multi_input
import twinrl.core.encoders.rllib
import twinrl.core.encoders.sets
import twinrl.core.encoders.stacks
import twinrl.core.graph.encoder
import twinrl.core.graph.head
import twinrl.core.graph.initializers
import twinrl.core.graph.layer
import twinrl.core.graph.memory
import twinrl.core.heads.candidates
import twinrl.core.heads.critics
import twinrl.core.heads.policy
import twinrl.core.heads.q
import twinrl.core.heads.routed
import twinrl.core.layers.attention
import twinrl.core.layers.basic
import twinrl.core.layers.images
import twinrl.core.layers.joins
import twinrl.core.layers.norms
import twinrl.core.layers.pointwise
import twinrl.core.layers.reductions
import twinrl.core.layers.series
import twinrl.core.layers.shapes
import twinrl.core.memory.gtrxl
import twinrl.core.memory.recurrent
import twinrl.core.model.aux_outputs
import twinrl.core.model.spec
import twinrl.core.preprocessors.normalize
import twinrl.core.preprocessors.scale_features
from twinrl.core.specs.registry import Written

_Activation: TypeAlias = Literal[
    "linear",
    "relu",
    "tanh",
    "sigmoid",
    "softplus",
    "leaky_relu",
    "elu",
    "selu",
    "gelu",
    "silu",
    "mish",
    "gelu_tanh",
    "relu6",
    "hardsigmoid",
    "hardswish",
    "softsign",
    "swish",
]
_Scheme: TypeAlias = Literal[
    "orthogonal",
    "glorot_uniform",
    "glorot_normal",
    "he_uniform",
    "he_normal",
    "lecun_uniform",
    "lecun_normal",
    "fan_in_uniform",
    "normc",
    "normal",
    "uniform",
    "constant",
    "zeros",
]

class Activation(twinrl.core.layers.basic.Activate):
    """An activation as a layer of its own."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, activation: _Activation
    ) -> None: ...

class ActorCritic(twinrl.core.heads.policy.ActorCriticHead):
    """Gives a policy's `dist_inputs` and the state's `value`. Each has its own `hidden` layers."""

    def __init__(
        self,
        *,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "tanh",
        layer_norm: bool = False,
        norm_epsilon: float = 1e-05,
        distribution: Any | None = None,
        box_distribution: Any | None = None,
        output_layer: bool = True,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        output_init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        candidates_key: str | int | Sequence[str | int] | None = None,
        candidate_encoder: Written[twinrl.core.graph.encoder.Encoder] | None = None,
        candidate_attention: twinrl.core.encoders.attention.Attention | Mapping[str, Any] | None = None,
        candidates: Mapping[Any, twinrl.core.heads.candidates.Candidates | Mapping[str, Any]]
        | Sequence[twinrl.core.heads.candidates.Candidates | Mapping[str, Any]] = ...,
        value_hidden: int | Sequence[int] | None = None,
        value_init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class Add(twinrl.core.layers.joins.Add):
    """The sum of its inputs."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class Apply(twinrl.core.layers.joins.Apply):
    """Applies a `function` value by value. It is named as in NumPy, and a comparison gives 1 or 0."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        function: Literal[
            "abs",
            "exp",
            "log",
            "sqrt",
            "sin",
            "cos",
            "erf",
            "floor",
            "trunc",
            "subtract",
            "divide",
            "power",
            "maximum",
            "minimum",
            "equal",
            "not_equal",
            "greater",
            "greater_equal",
            "less",
            "less_equal",
            "where",
        ],
    ) -> None: ...

class AsNumber(twinrl.core.layers.basic.AsNumber):
    """Gives a discrete part of the observation as its own numbers, and not one-hot."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class Attention(twinrl.core.encoders.attention.Attention):
    """Self-attention among a set's items, before they are pooled. `heads` must divide an item's features."""

    def __init__(self, *, heads: int = 2, layers: int = 1) -> None: ...

class Autoregressive(
    twinrl.core.distributions.choice.TypedChoice,
    twinrl.core.distributions.autoregressive.AutoregressiveOptions,
):
    """Chooses the parts of a `Dict` or `Tuple` in turn, each knowing those before it."""

    def __init__(
        self,
        *,
        order: Sequence[str | int | Sequence[str | int]] = ...,
        parts: Any | None = None,
        context: int = 32,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "tanh",
    ) -> None: ...

class AuxDense(twinrl.core.model.aux_outputs.DenseOutput):
    """Gives `[N, size]`: a linear layer, after any `hidden` ones."""

    def __init__(
        self,
        *,
        size: int,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "tanh",
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        output_init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class AuxFeatures(twinrl.core.model.aux_outputs.FeaturesOutput):
    """Gives the features themselves."""

    def __init__(self) -> None: ...

class AvgPool(twinrl.core.layers.images.AvgPool):
    """The mean of each window. Padding never counts."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        kernel: int | Sequence[int] = ...,
        stride: int | Sequence[int] | None = None,
        padding: Literal["valid", "same"] | int | Sequence[int | Sequence[int]] = "valid",
    ) -> None: ...

class BatchNorm(twinrl.core.layers.norms.BatchNorm):
    """Normalises each feature or channel over the batch, leaving padding out."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        epsilon: float = 1e-05,
        momentum: float = 0.1,
    ) -> None: ...

class Bernoulli(twinrl.core.distributions.choice.TypedChoice):
    """An independent bit for each component of a `MultiBinary`."""

    def __init__(self) -> None: ...

class Beta(twinrl.core.distributions.choice.TypedChoice):
    """A Beta for each component, stretched over the `Box` (Chou et al., 2017)."""

    def __init__(self) -> None: ...

class Broadcast(twinrl.core.layers.shapes.Broadcast):
    """Repeats each row along its axes of size 1, so that it has `shape`."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, shape: Sequence[int]
    ) -> None: ...

class Candidates(twinrl.core.heads.candidates.Candidates):
    """The candidates that one part of the action points at. Their key alone may stand for this."""

    def __init__(
        self,
        *,
        candidates_key: str | int | Sequence[str | int],
        candidate_encoder: Written[twinrl.core.graph.encoder.Encoder] | None = None,
        candidate_attention: twinrl.core.encoders.attention.Attention | Mapping[str, Any] | None = None,
    ) -> None: ...

class Categorical(twinrl.core.distributions.choice.TypedChoice):
    """One choice for a `Discrete`, or an independent one for each component of a `MultiDiscrete`."""

    def __init__(self) -> None: ...

class Clip(twinrl.core.layers.pointwise.Clip):
    """Keeps each value from `low` to `high`. A bound that is left out does not apply."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        low: float | None = None,
        high: float | None = None,
    ) -> None: ...

class Cnn(twinrl.core.encoders.stacks.Cnn):
    """Convolutions, each given as `[channels, kernel, stride]`, and then dense layers."""

    def __init__(
        self,
        *,
        activation: _Activation = "relu",
        layer_norm: bool = False,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        scale_images: bool = True,
        filters: Sequence[Sequence[int | Sequence[int]]] | None = None,
        padding: Literal["valid", "same"] | None = None,
        channels: Literal["first", "last"] | None = None,
        hidden: int | Sequence[int] | None = None,
    ) -> None: ...

class Column(twinrl.core.preprocessors.scale_features.Column):
    """How one raw feature reaches the encoder."""

    def __init__(
        self,
        *,
        kind: Literal["number", "skewed", "category"] = "number",
        center: float = 0.0,
        scale: float = 1.0,
        unit: float = 1.0,
        levels: Sequence[float] = ...,
        codes: int = 0,
        flag_missing: bool = False,
    ) -> None: ...

class Concat(twinrl.core.layers.shapes.Concat):
    """Joins its inputs along `axis`. Their other sizes must be equal."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, axis: int = -1
    ) -> None: ...

class Constant(twinrl.core.layers.basic.Constant):
    """A tensor that is the same for each row, such as a class token or position embeddings. It reads no input."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        shape: int | Sequence[int],
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        learned: bool = True,
    ) -> None: ...

class Conv1d(twinrl.core.layers.series.Conv1d):
    """A 1D convolution over `(length, channels)`, which gives `channels` output channels."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        channels: int,
        kernel: int = 3,
        stride: int = 1,
        padding: Literal["valid", "same"] | int | Sequence[int] = "valid",
        dilation: int = 1,
        groups: int = 1,
        activation: _Activation = "linear",
        bias: bool = True,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class Conv2d(twinrl.core.layers.images.Conv):
    """A 2D convolution that gives `channels` output channels."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        channels: int,
        kernel: int | Sequence[int] = ...,
        stride: int | Sequence[int] = ...,
        padding: Literal["valid", "same"] | int | Sequence[int | Sequence[int]] = "valid",
        dilation: int | Sequence[int] = ...,
        groups: int = 1,
        activation: _Activation = "linear",
        bias: bool = True,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class Critic(twinrl.core.heads.critics.CriticHead):
    """Gives `action_values [N, ensemble]`: each member's Q(s, a), for the argument `action`."""

    def __init__(
        self,
        *,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "relu",
        layer_norm: bool = False,
        ensemble: int = 1,
        input_norm: bool = False,
    ) -> None: ...

class Cumsum(twinrl.core.layers.reductions.Cumsum):
    """The running sum along `axis`."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, axis: int = -1
    ) -> None: ...

class Dense(twinrl.core.layers.basic.Dense):
    """A fully connected layer."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        units: int,
        activation: _Activation = "linear",
        bias: bool = True,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        flatten: bool = True,
    ) -> None: ...

class Deterministic(twinrl.core.distributions.choice.TypedChoice):
    """Puts all mass on one action."""

    def __init__(self) -> None: ...

class DotProductAttention(twinrl.core.layers.attention.DotProductAttention):
    """Attention with no weights, on queries `(..., L, size)`, keys `(..., S, size)` and values `(..., S, out)`."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        scale: float | None = None,
    ) -> None: ...

class Dropout(twinrl.core.layers.basic.Dropout):
    """In training mode, zeroes each unit with the probability `rate`, and scales up the rest."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, rate: float = 0.5
    ) -> None: ...

class Each(twinrl.core.layers.basic.Each):
    """Runs `layers` on each entry of the first axis, such as each frame of a clip, with the same weights."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        layers: Sequence[Written[twinrl.core.graph.layer.Layer]],
    ) -> None: ...

class Embedding(twinrl.core.layers.basic.Embedding):
    """A learned vector for each whole number."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        size: int,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        count: int | None = None,
    ) -> None: ...

class Flatten(twinrl.core.layers.shapes.Flatten):
    """Makes each row a vector. Images are flattened with their channels last."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class Gate(twinrl.core.layers.joins.Gate):
    """Gives `x * activation(gate)`. The two are its inputs, or the halves of one input's last axis, as in a GLU."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        activation: _Activation = "sigmoid",
    ) -> None: ...

class Gaussian(
    twinrl.core.distributions.choice.TypedChoice, twinrl.core.distributions.gaussian.GaussianOptions
):
    """An independent Gaussian for each component of a `Box`. Its draws may leave the bounds."""

    def __init__(
        self,
        *,
        log_std: Literal["network", "free"] = "free",
        log_std_init: float = 0.0,
        min_log_std: float = -20.0,
        max_log_std: float = 20.0,
        max_mean: float | None = None,
        rescale: bool = False,
    ) -> None: ...

class GeluTanh(twinrl.core.layers.pointwise.GeluTanh):
    """The tanh approximation of GELU."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class Graph(twinrl.core.encoders.graphs.Graph):
    """Layers that each name their `input`. The last one's output, flattened, is the features."""

    def __init__(
        self,
        *,
        layers: Sequence[Written[twinrl.core.graph.layer.Layer]],
        channels: Literal["first", "last"] | Mapping[Any, Literal["first", "last"]] | None = None,
        scale_images: bool = True,
    ) -> None: ...

class GroupNorm(twinrl.core.layers.norms.GroupNorm):
    """Splits the features or channels into `groups`, and normalises each group over all of a row's positions."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        groups: int = 1,
        epsilon: float = 1e-05,
    ) -> None: ...

class Gru(twinrl.core.memory.recurrent.Gru):
    """Gated recurrent units (Cho et al., 2014)."""

    def __init__(
        self,
        *,
        size: int = 128,
        prev_actions: int = 0,
        prev_rewards: int = 0,
        scale_actions: bool = False,
        clip_actions: bool = True,
        layers: int = 1,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class Gtrxl(twinrl.core.memory.gtrxl.Gtrxl):
    """A gated transformer, in which a step attends to itself and to the `window` steps before it in its episode."""

    def __init__(
        self,
        *,
        size: int = 64,
        prev_actions: int = 0,
        prev_rewards: int = 0,
        scale_actions: bool = False,
        clip_actions: bool = True,
        layers: int = 1,
        heads: int = 1,
        head_size: int | None = None,
        mlp_size: int | None = None,
        window: int = 16,
        gate_bias: float = 2.0,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        norm_epsilon: float = 1e-05,
        zero_padding: bool = False,
    ) -> None: ...

class Hardsigmoid(twinrl.core.layers.pointwise.HardSigmoid):
    """Gives `relu6(x + 3) / 6`."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class Hardswish(twinrl.core.layers.pointwise.HardSwish):
    """Gives `x * hardsigmoid(x)`."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class Initializer(twinrl.core.graph.initializers.Initializer):
    """A scheme for initial weights, times `gain`."""

    def __init__(self, *, type: _Scheme = "orthogonal", gain: float = 1.0) -> None: ...

class LayerNorm(twinrl.core.layers.norms.LayerNorm):
    """Normalises over the last axis: the features, or each pixel's channels."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, epsilon: float = 1e-05
    ) -> None: ...

class Leaky(twinrl.core.layers.pointwise.Leaky):
    """A leaky ReLU whose slope below zero is `slope`."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, slope: float
    ) -> None: ...

class Lstm(twinrl.core.memory.recurrent.Lstm):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997)."""

    def __init__(
        self,
        *,
        size: int = 128,
        prev_actions: int = 0,
        prev_rewards: int = 0,
        scale_actions: bool = False,
        clip_actions: bool = True,
        layers: int = 1,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class Matmul(twinrl.core.layers.joins.Matmul):
    """The matrix product of two inputs, `(..., m, k)` and `(..., k, n)`. Their leading axes broadcast."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class MaxPool(twinrl.core.layers.images.MaxPool):
    """The maximum of each window. Padding never counts."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        kernel: int | Sequence[int] = ...,
        stride: int | Sequence[int] | None = None,
        padding: Literal["valid", "same"] | int | Sequence[int | Sequence[int]] = "valid",
    ) -> None: ...

class Mlp(twinrl.core.encoders.stacks.Mlp):
    """Dense layers over the whole observation, flattened."""

    def __init__(
        self,
        *,
        activation: _Activation = "tanh",
        layer_norm: bool = False,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        scale_images: bool = True,
        hidden: int | Sequence[int] = ...,
    ) -> None: ...

class MultiCategorical(twinrl.core.distributions.choice.TypedChoice):
    """Independent categoricals, one for each component of a `MultiDiscrete`."""

    def __init__(self) -> None: ...

class MultiHeadAttention(twinrl.core.layers.attention.MultiHeadAttention):
    """Lets each token of its first input attend to the others, or to the tokens of a second input."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        heads: int,
        head_size: int | None = None,
        causal: bool = False,
        bias: bool = True,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class MultiInput(twinrl.core.encoders.multi_input.MultiInput):
    """Gives each part of a `Dict` or `Tuple` its own encoder, and concatenates their features."""

    def __init__(
        self,
        *,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "relu",
        layer_norm: bool = False,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        inputs: Mapping[Any, Any] | Sequence[Any] = ...,
        share: Sequence[Sequence[str]] = ...,
    ) -> None: ...

class Multiply(twinrl.core.layers.joins.Multiply):
    """The product of its inputs, value by value."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class Normalize(twinrl.core.preprocessors.normalize.Normalize):
    """Gives `(x - mean) / sqrt(variance + epsilon)`, clipped, with the moments of all that it has been shown."""

    def __init__(
        self,
        *,
        keys: Sequence[str | int | Sequence[str | int]] | None = None,
        clip: float | None = 10.0,
        clip_from_start: bool = False,
        epsilon: float = 1e-08,
        one_hot: bool = False,
    ) -> None: ...

class Pad(twinrl.core.layers.shapes.Pad):
    """Adds zeros `before` and `after` the entries along `axis`."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        axis: int = -1,
        before: int = 0,
        after: int = 0,
    ) -> None: ...

class ParametricQ(twinrl.core.heads.q.ParametricQHead):
    """Gives a Q-value for each candidate in the observation. An action is a candidate's index."""

    def __init__(
        self,
        *,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "relu",
        dueling: bool = False,
        num_atoms: int = 1,
        v_min: float = -10.0,
        v_max: float = 10.0,
        quantiles: int | None = None,
        noisy: bool = False,
        sigma0: float = 0.5,
        layer_norm: bool = False,
        norm_epsilon: float = 1e-05,
        norm_last: bool = False,
        output_layer: bool = True,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        candidates_key: str | int | Sequence[str | int],
        candidate_encoder: Written[twinrl.core.graph.encoder.Encoder] | None = None,
        candidate_attention: twinrl.core.encoders.attention.Attention | Mapping[str, Any] | None = None,
    ) -> None: ...

class Policy(twinrl.core.heads.policy.PolicyHead):
    """Gives `dist_inputs`, the parameters of a distribution over the actions."""

    def __init__(
        self,
        *,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "tanh",
        layer_norm: bool = False,
        norm_epsilon: float = 1e-05,
        distribution: Any | None = None,
        box_distribution: Any | None = None,
        output_layer: bool = True,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        output_init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        candidates_key: str | int | Sequence[str | int] | None = None,
        candidate_encoder: Written[twinrl.core.graph.encoder.Encoder] | None = None,
        candidate_attention: twinrl.core.encoders.attention.Attention | Mapping[str, Any] | None = None,
        candidates: Mapping[Any, twinrl.core.heads.candidates.Candidates | Mapping[str, Any]]
        | Sequence[twinrl.core.heads.candidates.Candidates | Mapping[str, Any]] = ...,
    ) -> None: ...

class Q(twinrl.core.heads.q.QHead):
    """Gives `q_values`, one for each action."""

    def __init__(
        self,
        *,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "relu",
        dueling: bool = False,
        num_atoms: int = 1,
        v_min: float = -10.0,
        v_max: float = 10.0,
        quantiles: int | None = None,
        noisy: bool = False,
        sigma0: float = 0.5,
        layer_norm: bool = False,
        norm_epsilon: float = 1e-05,
        norm_last: bool = False,
        output_layer: bool = True,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class Reduce(twinrl.core.layers.reductions.Reduce):
    """The mean, sum or maximum over `axes`. A second input is a mask over the first's leading axes."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        function: Literal["mean", "sum", "max"] = "mean",
        axes: Sequence[int] | None = None,
        keepdims: bool = False,
    ) -> None: ...

class Relu6(twinrl.core.layers.pointwise.Relu6):
    """A ReLU that stops at 6."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class Rescale(twinrl.core.layers.pointwise.Rescale):
    """Gives `(x - center) * factor`. Each is a number, or has one for each channel or each value of a row."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        center: float | Sequence[float] = 0.0,
        factor: float | Sequence[float] = 1.0,
    ) -> None: ...

class Reshape(twinrl.core.layers.shapes.Reshape):
    """Gives each row the `shape`, and then puts its axes in the order `axes`."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        shape: Sequence[int],
        axes: Sequence[int] | None = None,
    ) -> None: ...

class Residual(twinrl.core.layers.basic.Residual):
    """A residual block: `shortcut(x) + layers(x)` (He et al., 2016)."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        layers: Sequence[Written[twinrl.core.graph.layer.Layer]],
        shortcut: Sequence[Written[twinrl.core.graph.layer.Layer]] = ...,
    ) -> None: ...

class Rllib(twinrl.core.encoders.rllib.RllibEncoder):
    """RLlib's choice of network for the observation space. `ModelSpec.from_rllib` gives it."""

    def __init__(
        self,
        *,
        fcnet_hiddens: int | Sequence[int] = ...,
        fcnet_activation: _Activation = "tanh",
        fcnet_init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        conv_filters: Sequence[Sequence[Any]] | None = None,
        conv_activation: _Activation = "relu",
        conv_init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        post_fcnet_hiddens: int | Sequence[int] = ...,
        post_fcnet_activation: _Activation | None = None,
        post_fcnet_init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
    ) -> None: ...

class RmsNorm(twinrl.core.layers.norms.RmsNorm):
    """Divides by the root mean square of the last axis. It has a scale, and no offset."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, epsilon: float = 1e-05
    ) -> None: ...

class Routed(twinrl.core.heads.routed.RoutedHead):
    """Gives each row the outputs of the route that its tag names."""

    def __init__(
        self,
        *,
        tag: twinrl.core.heads.routed.Tag | Mapping[str, Any],
        routes: Mapping[Any, Written[twinrl.core.graph.head.Head]]
        | Sequence[Written[twinrl.core.graph.head.Head]],
    ) -> None: ...

class ScaleFeatures(twinrl.core.preprocessors.scale_features.ScaleFeatures):
    """Scales raw features as the layer of that name does, in the observation or in its part at `key`."""

    def __init__(
        self,
        *,
        columns: Sequence[twinrl.core.preprocessors.scale_features.Column | Mapping[str, Any]],
        key: str | int | Sequence[str | int] = ...,
    ) -> None: ...

class ScaleFeaturesLayer(twinrl.core.preprocessors.scale_features.ScaleFeaturesLayer):
    """Scales raw features. A vector has one column for each entry, and an image one plain number for all."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        columns: Sequence[twinrl.core.preprocessors.scale_features.Column | Mapping[str, Any]],
    ) -> None: ...

class Set(twinrl.core.encoders.sets.Set):
    """Runs one encoder on every item of a `Sequence`, and pools the results (Zaheer et al., 2017)."""

    def __init__(
        self,
        *,
        hidden: int | Sequence[int] = ...,
        activation: _Activation = "relu",
        layer_norm: bool = False,
        init: twinrl.core.graph.initializers.Initializer | _Scheme | Mapping[str, Any] = ...,
        max_length: int = 64,
        element: Written[twinrl.core.graph.encoder.Encoder] | None = None,
        attention: twinrl.core.encoders.attention.Attention | Mapping[str, Any] | None = None,
        pool: Literal["mean", "sum", "max"] = "mean",
        with_length: bool = False,
    ) -> None: ...

class Slice(twinrl.core.layers.shapes.Slice):
    """Keeps `start:stop:step` along `axis`, as Python does. The axis stays, even with one entry."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        axis: int = -1,
        start: int = 0,
        stop: int | None = None,
        step: int = 1,
    ) -> None: ...

class Softmax(twinrl.core.layers.reductions.Softmax):
    """The softmax along the last axis, or with `log` its logarithm."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, log: bool = False
    ) -> None: ...

class Softsign(twinrl.core.layers.pointwise.Softsign):
    """Gives `x / (1 + abs(x))`."""

    def __init__(self, *, name: str | None = None, input: Sequence[str | float] | None = None) -> None: ...

class SquashedDeterministic(
    twinrl.core.distributions.choice.TypedChoice,
    twinrl.core.distributions.deterministic.SquashedDeterministicOptions,
):
    """Puts all mass on `tanh` of the network's output, stretched over the `Box`, as TD3's actor does."""

    def __init__(self, *, bounds: Sequence[float | Sequence[float]] | None = None) -> None: ...

class SquashedGaussian(
    twinrl.core.distributions.choice.TypedChoice, twinrl.core.distributions.gaussian.SquashedOptions
):
    """`tanh` of a Gaussian, stretched over the `Box` (Haarnoja et al., 2018). `mode` is the squashed mean."""

    def __init__(
        self,
        *,
        log_std: Literal["network", "free"] = "network",
        log_std_init: float = 0.0,
        min_log_std: float = -20.0,
        max_log_std: float = 2.0,
        max_mean: float | None = None,
        bounds: Sequence[float | Sequence[float]] | None = None,
        squash_mode: bool = True,
    ) -> None: ...

class Stack(twinrl.core.encoders.stacks.Stack):
    """Runs `layers` in order, and flattens the result."""

    def __init__(
        self,
        *,
        layers: Sequence[Written[twinrl.core.graph.layer.Layer]],
        channels: Literal["first", "last"] | None = None,
        scale_images: bool = True,
    ) -> None: ...

class Tag(twinrl.core.heads.routed.Tag):
    """Where the observation says which route a row takes."""

    def __init__(
        self, *, key: str | int | Sequence[str | int] | None = None, index: int | None = None
    ) -> None: ...

class Take(twinrl.core.layers.shapes.Take):
    """Gives the entries at `indices` along `axis`. They may come in any order, and more than once."""

    def __init__(
        self,
        *,
        name: str | None = None,
        input: Sequence[str | float] | None = None,
        indices: Sequence[int],
        axis: int = -1,
    ) -> None: ...

class Transpose(twinrl.core.layers.shapes.Transpose):
    """Puts the axes of each row in the order `axes`."""

    def __init__(
        self, *, name: str | None = None, input: Sequence[str | float] | None = None, axes: Sequence[int]
    ) -> None: ...

class Value(twinrl.core.heads.critics.ValueHead):
    """Gives the state's `value [N]` alone."""

    def __init__(
        self, *, hidden: int | Sequence[int] = ..., activation: _Activation = "relu", layer_norm: bool = False
    ) -> None: ...

class ValueTower(twinrl.core.model.spec.ValueTower):
    """A value tower that differs from the policy's."""

    def __init__(
        self,
        *,
        encoder: Written[twinrl.core.graph.encoder.Encoder] | None = None,
        memory: Written[twinrl.core.graph.memory.Memory] | None = None,
    ) -> None: ...

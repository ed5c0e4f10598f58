"""A design as a hand-written torch module, and as an ONNX file. Neither uses any of twinrl's code."""

import warnings

import torch
from torch import nn
from torch.nn import functional

from benchmarks.mutation.designs import FILL, ITEM_LAYER, MAX_ITEMS, MEMORY

LOWEST = torch.finfo(torch.float32).min
STALE = 0.5
"""What a memory that is not reset still holds when an episode starts."""
_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "offset": "bias",
    "mean": "running_mean",
    "variance": "running_var",
}
_RECURRENT_NAMES = {
    "kernel": "weight_ih_l0",
    "recurrent_kernel": "weight_hh_l0",
    "bias": "bias_ih_l0",
    "recurrent_bias": "bias_hh_l0",
}


def module_name(layer):
    """Return what `ByHand` calls the layer that twinrl calls `layer`."""
    return layer.replace(".", "_")


class RmsNorm(nn.RMSNorm):
    """torch's TorchScript exporter has no operator for the fused form."""

    def forward(self, x):
        if not torch.jit.is_tracing():
            return super().forward(x)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class ByHand(nn.Module):
    """Takes a batch of observations, and gives the scores and any value. With memory it takes whole episodes."""

    def __init__(self, design):
        super().__init__()
        self.design = design
        self.stack = [(f"encoder.inputs.x.layers.{i}", layer) for i, layer in enumerate(design.layers)]
        options = dict(self.stack) | {MEMORY: {"type": design.memory}}
        by_layer = {}
        for name, x in design.weights.items():
            layer, _, key = name.rpartition(".")
            by_layer.setdefault(layer, {})[key] = torch.tensor(x)
        for layer, weights in by_layer.items():
            if "log_std" not in weights:
                self.add_module(module_name(layer), _module(options.get(layer, {"type": "dense"}), weights))
        self.log_stds = [weights["log_std"] for weights in by_layer.values() if "log_std" in weights]
        self.eval()

    def layer(self, name):
        return getattr(self, module_name(name))

    def forward(self, obs):
        features = self.encode(obs)
        if self.design.memory:
            zeros = features.new_zeros(1, len(features), self.design.memory_size)
            features, _ = self.remember(features, [zeros] * (2 if self.design.memory == "lstm" else 1))
        return self.heads(features, obs)

    def encode(self, obs):
        design = self.design
        parts = []
        if design.pool:
            parts.append(self._pool(obs["items"]))
        if design.head == "filled":
            parts.append(obs["legal"])
        if design.routes:
            parts.append((obs["task"][..., None] == torch.arange(design.routes)).to(obs["x"].dtype))
        x = self._run_stack(obs["x"].reshape(-1, *design.shape))
        parts.append(x.unflatten(0, obs["x"].shape[:2]) if obs["x"].ndim > len(design.shape) + 1 else x)
        return torch.cat(parts, -1)

    def _run_stack(self, x):
        for name, options in self.stack:
            if options["type"] == "conv2d":
                rows, columns = options["padding"]
                x = self.layer(name)(functional.pad(x.permute(0, 3, 1, 2), (*columns, *rows)))
            elif options["type"] == "flatten":
                x = x.permute(0, 2, 3, 1).flatten(1)
            elif hasattr(self, module_name(name)):
                x = self.layer(name)(x)
            else:
                x = getattr(functional, options["type"])(x)
        return x

    def _pool(self, items):
        features = self.layer(ITEM_LAYER)(items["values"]).tanh()
        length = items["length"][..., None]
        if self.design.drops == "items":
            length = length * 0 + MAX_ITEMS
        exists = (torch.arange(MAX_ITEMS) < length)[..., None]
        if self.design.pool == "max":
            return torch.where(length > 0, torch.where(exists, features, -2.0).amax(-2), 0.0)
        total = torch.where(exists, features, 0.0).sum(-2)
        return total if self.design.pool == "sum" else total / length.clamp(min=1)

    def remember(self, x, state):
        """Return the outputs for `x [B, T, size]`, and the last state. Each entry of a state is `[1, B, size]`."""
        if self.design.drops == "reset":
            is_start = state[0].abs().sum(-1, keepdim=True) == 0
            state = [torch.where(is_start, STALE, entry) for entry in state]
        if self.design.memory == "lstm":
            return self.layer(MEMORY)(x, tuple(state))
        y, h = self.layer(MEMORY)(x, state[0])
        return y, [h]

    def heads(self, features, obs):
        design = self.design
        outputs = {}
        for route, head in enumerate(design.head_names()):
            scores, *value = (self.layer(name)(features) for name in design.output_layers(head))
            if self.log_stds:
                scores = torch.cat([scores, self.log_stds[route].to(scores.dtype).expand_as(scores)], -1)
            for key, x in zip((design.scores_key, "value"), (scores, *value), strict=False):
                outputs[key] = torch.where(obs["task"][..., None] == route, x, outputs[key]) if route else x
        if "value" in outputs:
            outputs["value"] = outputs["value"][..., 0]
        if design.masked:
            scores = outputs[design.scores_key]
            legal = obs["legal"] * 0 + 1 if design.drops == "legal" else obs["legal"]
            filled = scores + FILL * (1 - legal)
            masked = torch.where(legal > 0, scores, LOWEST)
            outputs[design.scores_key] = filled if design.head == "filled" else masked
        return outputs


def _module(options, weights):
    kind = options["type"]
    shape = next(iter(weights.values())).shape
    if kind in ("lstm", "gru"):
        module = getattr(nn, kind.upper())(shape[0], len(weights["recurrent_kernel"]), batch_first=True)
        module.bias_hh_l0.data.zero_()
    elif kind == "conv2d":
        module = nn.Conv2d(shape[2], shape[3], shape[:2], options["stride"])
    elif kind == "dense":
        module = nn.Linear(*shape)
    else:
        norm = {"layer_norm": nn.LayerNorm, "rms_norm": RmsNorm, "batch_norm": nn.BatchNorm1d}[kind]
        module = norm(shape[0], options["epsilon"])
    names = _RECURRENT_NAMES if kind in ("lstm", "gru") else _TORCH_NAMES
    for key, x in weights.items():
        in_torch_layout = x.permute(3, 2, 0, 1) if x.ndim == 4 else x.t()
        getattr(module, names.get(key, key)).data.copy_(in_torch_layout)
    return module


def as_tensors(obs, dtype):
    if isinstance(obs, dict):
        return {key: as_tensors(part, dtype) for key, part in obs.items()}
    return torch.tensor(obs, dtype=dtype)


class _Served(nn.Module):
    """One step of a `ByHand`, with the inputs and outputs that twinrl's own export has."""

    def __init__(self, network, input_names):
        super().__init__()
        self.network = network
        self.input_names = input_names

    def forward(self, *tensors):
        return tuple(self.outputs(*tensors).values())

    def outputs(self, *tensors):
        network, design = self.network, self.network.design
        inputs = {name: x.float() for name, x in zip(self.input_names, tensors, strict=True)}
        obs = {key: inputs.get(f"obs_{key}") for key in ("x", "legal", "task")}
        obs["items"] = {key: inputs.get(f"obs_items_{key}") for key in ("length", "values")}
        features = network.encode(obs)
        next_state = {}
        if design.memory:
            names = [name for name in inputs if name.startswith("state_")]
            y, state = network.remember(features[:, None], [inputs[name].transpose(0, 1) for name in names])
            features = y[:, 0]
            next_state = {f"next_{name}": x.transpose(0, 1) for name, x in zip(names, state, strict=True)}
        outputs = network.heads(features, obs)
        return self._decide(outputs[design.scores_key]) | outputs | next_state

    def _decide(self, scores):
        design = self.network.design
        if design.head == "gaussian":
            return {"action": scores[:, : design.actions]}
        action = scores.argmax(-1)
        one_hot = (action[:, None] == torch.arange(design.actions)).float()
        return {"action": action, "probabilities": one_hot if design.head == "q" else scores.softmax(-1)}


def write_onnx(design, path):
    """Write the file with torch's TorchScript exporter, which is many times faster than the one twinrl uses."""
    example = {"obs_x": torch.zeros(2, *design.shape)}
    if design.pool:
        example["obs_items_length"] = torch.ones(2, dtype=torch.int64)
        example["obs_items_values"] = torch.zeros(2, MAX_ITEMS, 3)
    if design.masked:
        example["obs_legal"] = torch.ones(2, design.actions, dtype=torch.int8)
    if design.routes:
        example["obs_task"] = torch.zeros(2, dtype=torch.int64)
    for entry in {"lstm": "hc", "gru": "h", None: ""}[design.memory]:
        example[f"state_memory_{entry}"] = torch.zeros(2, 1, design.memory_size)
    served = _Served(ByHand(design), list(example)).eval()
    output_names = list(served.outputs(*example.values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            served,
            tuple(example.values()),
            path,
            dynamo=False,
            input_names=list(example),
            output_names=output_names,
            dynamic_axes={name: {0: "batch"} for name in (*example, *output_names)},
        )

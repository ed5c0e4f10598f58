"""The benchmark's networks as a torch user would write them, and a timed pass through any module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn


class ActorCritic(nn.Module):
    def __init__(self, body: nn.Module, features: int, actions: int) -> None:
        super().__init__()
        self.body, self.logits, self.value = body, nn.Linear(features, actions), nn.Linear(features, 1)

    def forward(self, observation: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.body(observation)
        return {"dist_inputs": self.logits(features), "value": self.value(features).squeeze(-1)}


class Pixels(nn.Module):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return image.permute(0, 3, 1, 2).float() / 255


class Lstm(nn.LSTM):
    def forward(self, sequence: torch.Tensor) -> torch.Tensor:
        return super().forward(sequence)[0]


class Critics(nn.ModuleList):
    def forward(self, observation: torch.Tensor, action: torch.Tensor) -> dict[str, torch.Tensor]:
        pair = torch.cat([observation, action], -1)
        return {"action_values": torch.cat([critic(pair) for critic in self], -1)}


def critics(count: int, inputs: int, actions: int, width: int) -> nn.Module:
    def critic() -> nn.Module:
        hidden = [nn.Linear(inputs + actions, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(width, 1))

    return Critics(critic() for _ in range(count))


def mlp(inputs: int, width: int, actions: int) -> nn.Module:
    body = nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
    return ActorCritic(body, width, actions)


def nature(actions: int) -> nn.Module:
    layers: list[nn.Module] = [Pixels()]
    for shape in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [nn.Conv2d(*shape), nn.ReLU()]
    return ActorCritic(nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()), 512, actions)


def lstm(inputs: int, width: int, size: int, actions: int) -> nn.Module:
    body = nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), Lstm(width, size, batch_first=True))
    return ActorCritic(body, size, actions)


def kernel_size(model: nn.Module) -> int:
    """Biases are left out, since `nn.LSTM` has two where one would do."""
    return sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)


def weight_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def critic_pass(model: nn.Module, observation: np.ndarray, action: np.ndarray) -> Callable[[], Any]:
    observations = torch.as_tensor(observation)
    actions = torch.as_tensor(action)

    def call() -> None:
        model.zero_grad()
        model(observations, action=actions)["action_values"].square().mean().backward()

    return call


def training_pass(model: nn.Module, observation: np.ndarray) -> Callable[[], Any]:
    tensor = torch.as_tensor(observation)

    def call() -> None:
        model.zero_grad()
        outputs = model(tensor)
        (outputs["dist_inputs"].square().mean() + outputs["value"].square().mean()).backward()

    return call

"""The tasks of `learning.py`, and what each must reach."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "training"


class Row(NamedTuple):
    name: str
    title: str
    target: float
    episodes: int = 20
    control: bool = False
    """A control lacks what the task needs, and must stay at or below its target."""
    variants: tuple[dict[str, Any], ...] = ({},)
    """Environment options to evaluate under. A run counts with its worst."""
    masked: bool = False
    exported: bool = False
    """Whether the model plays as an ONNX file, which gets only the inputs that it asks for."""

    @property
    def config(self) -> Path:
        return EXAMPLES / f"{self.name}.yaml"

    def fingerprint(self) -> str:
        """Changes with the config, so that a result of other settings is never reported."""
        lines = [line for line in self.config.read_text().splitlines() if not line.startswith("#")]
        tasks = (EXAMPLES / "tasks.py").read_text() if any("tasks.py" in line for line in lines) else ""
        return hashlib.sha256(repr((lines, tasks, self.episodes, self.variants)).encode()).hexdigest()[:8]


ROWS = {
    row.name: row
    for row in (
        Row("ppo-cartpole", "PPO, CartPole-v1", 500),
        Row("dqn-cartpole", "DQN, CartPole-v1", 475),
        Row("rainbow-cartpole", "Rainbow, CartPole-v1", 475),
        Row("dqn-acrobot", "DQN, Acrobot-v1", -85, episodes=100),
        Row("sac-pendulum", "SAC, Pendulum-v1", -170, episodes=100),
        Row("qr-dqn-acrobot", "QR-DQN, Acrobot-v1", -80, episodes=100),
        Row("td3-pendulum", "TD3, Pendulum-v1", -170, episodes=100),
        Row("sac-cartpole", "discrete SAC, CartPole-v1", 475),
        Row("sac-mountain-car", "SAC with pink noise, MountainCarContinuous-v0", 88),
        Row("ppo-pointer", "PPO over changing candidates", 19, episodes=100),
        Row("ppo-asymmetric", "asymmetric PPO, played from its ONNX file", 16.5, episodes=100, exported=True),
        Row("ppo-lstm", "PPO with LSTM, velocities hidden", 450),
        Row("ppo-gtrxl", "PPO with GTrXL, velocities hidden", 450),
        Row("ppo-no-memory", "PPO without memory, velocities hidden", 100, control=True),
        Row("dqn-taxi", "masked DQN, Taxi-v4", 7, episodes=300, masked=True),
        Row("ppo-routed", "routed PPO, two opposite CartPoles", 475, variants=({"task": 0}, {"task": 1})),
        # The maze and a greedy policy are both deterministic, so one episode tells all.
        Row("ppo-maze-curiosity", "PPO with curiosity, sparse maze", 1, episodes=1),
        Row("ppo-maze", "PPO without curiosity, sparse maze", 0, episodes=1, control=True),
        Row("ppo-minigrid", "PPO from pixels, MiniGrid-Empty-8x8", 0.9, episodes=5),
    )
}

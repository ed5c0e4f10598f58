"""A twinrl encoder as the feature extractor of a Stable-Baselines3 agent, then moved to Keras."""

import numpy as np
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import twinrl


class TwinEncoder(BaseFeaturesExtractor):
    """For `Box` observations, or a `Dict` of them. With images, also pass `normalize_images=False`."""

    def __init__(self, observation_space, encoder):
        # With `head: None` the model gives only features, and the action space does not matter.
        model = twinrl.build(
            {"encoder": encoder, "head": None}, observation_space, spaces.Discrete(1), "torch"
        )
        one = observation_space.sample()
        batch = {key: x[None] for key, x in one.items()} if isinstance(one, dict) else one[None]
        super().__init__(observation_space, twinrl.predict(model, batch)["features"].shape[1])
        self.model = model

    def forward(self, observations):
        return self.model(observations)["features"]


extractor = {
    "features_extractor_class": TwinEncoder,
    "features_extractor_kwargs": {"encoder": {"type": "mlp", "hidden": [64, 64], "layer_norm": True}},
    "ortho_init": False,
}
agent = PPO("MlpPolicy", "CartPole-v1", policy_kwargs=extractor, n_steps=256, seed=0, device="cpu")
trained = agent.policy.features_extractor.model
before = twinrl.get_weights(trained)
agent.learn(512)

moved = max(np.abs(after - before[name]).max() for name, after in twinrl.get_weights(trained).items())
report = twinrl.check_parity(trained, twinrl.convert(trained, "tf"))
print(f"training moved the encoder's weights by up to {moved:.4f}\n{report}")
raise SystemExit(not (moved > 0 and report.ok))

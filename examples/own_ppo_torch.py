"""PPO in a plain torch loop of your own, on a twinrl model with an LSTM and action masks."""

import torch
from own_ppo_rollouts import CLIP, EPOCHS, SPEC, make_envs, rollouts, score

import twinrl

envs = make_envs()
model = twinrl.build(SPEC, envs.single_observation_space, envs.single_action_space, backend="torch")
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, eps=1e-5)

for batch in rollouts(model, envs, count=30):
    old_log_prob, advantage, target = (
        torch.as_tensor(batch[key]) for key in ("log_prob", "advantage", "target")
    )
    for _ in range(EPOCHS):
        outputs = model(batch["obs"], state=batch["state"], episode_start=batch["start"])
        dist = twinrl.distribution(model, outputs)
        ratio = torch.exp(dist.log_prob(batch["action"]) - old_log_prob)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        loss = torch.mean(0.5 * (outputs["value"] - target) ** 2 - gain - 0.01 * dist.entropy())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print(f"mean return {score(model):.3f}")

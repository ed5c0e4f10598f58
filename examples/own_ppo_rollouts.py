"""What the `own_ppo` examples share: a model with memory and masks, and its rollouts in NumPy."""

import chores  # noqa: F401  Registers Chores-v0.
import gymnasium as gym
import numpy as np

import twinrl

SPEC = {
    "encoder": {"type": "multi_input", "inputs": {"senses": {"type": "mlp", "hidden": []}}, "hidden": [64]},
    "memory": {"type": "lstm", "size": 32},
    "mask_key": "legal",
}
GAMMA, LAMBDA, CLIP, EPOCHS = 0.95, 0.9, 0.2, 4


def make_envs(count=16):
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    return gym.make_vec("Chores-v0", count, vectorization_mode="sync", vector_kwargs=same_step)


def stack(items, axis=1):
    """Nested arrays, joined along a new axis: by default, time."""
    if isinstance(items[0], dict):
        return {key: stack([item[key] for item in items], axis) for key in items[0]}
    return np.stack(items, axis)


def rollouts(model, envs, count, steps=16):
    """Yield batches `[envs, steps]`, each collected with the model's weights of that moment."""
    # A NumPy twin is the fastest way to act on a few observations.
    actor, rng = twinrl.convert(model, "numpy"), np.random.default_rng(0)
    obs, _ = envs.reset(seed=0)
    state, start = twinrl.initial_state(actor, envs.num_envs), np.ones(envs.num_envs, bool)

    def look(obs, start):
        return twinrl.predict(actor, stack([obs]), state=state, episode_start=start[:, None])

    for _ in range(count):
        twinrl.set_weights(actor, twinrl.get_weights(model))
        first_state, rows = state, []
        for _ in range(steps):
            outputs = look(obs, start)
            action, log_prob = twinrl.distribution(actor, outputs).sample_and_log_prob(rng)
            row = {"obs": obs, "start": start, "action": action[:, 0], "log_prob": log_prob[:, 0]}
            obs, reward, terminated, truncated, info = envs.step(row["action"])
            state, start = outputs["state"], terminated | truncated
            row |= {
                "value": outputs["value"][:, 0],
                "reward": reward,
                "end": start,
                "tail": np.zeros(len(start)),
            }
            if (cut := truncated & ~terminated).any():  # A time limit is no true end: its last value counts.
                last = stack([info["final_obs"][i if cut[i] else cut.argmax()] for i in range(len(cut))], 0)
                row["tail"] = cut * look(last, np.zeros_like(cut))["value"][:, 0]
            rows.append(row)
        yield finish(stack(rows), look(obs, start)["value"][:, 0]) | {"state": first_state}


def finish(batch, next_value):
    """Add generalised advantage estimates and value targets."""
    advantage, running = np.zeros_like(batch["value"]), 0.0
    for t in reversed(range(advantage.shape[1])):
        going = ~batch["end"][:, t]
        surprise = (
            batch["reward"][:, t] + GAMMA * (going * next_value + batch["tail"][:, t]) - batch["value"][:, t]
        )
        advantage[:, t] = running = surprise + GAMMA * LAMBDA * going * running
        next_value = batch["value"][:, t]
    target = advantage + batch["value"]
    return batch | {"target": target, "advantage": (advantage - advantage.mean()) / (advantage.std() + 1e-8)}


def score(model, episodes=20):
    """The mean return of greedy play. The best possible is 0.85, and a policy that never arrives gets -1."""
    env, policy, total = gym.make("Chores-v0"), twinrl.Policy(model), 0.0
    for seed in range(episodes):
        (obs, _), done = env.reset(seed=seed), False
        policy.reset()
        while not done:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs, deterministic=True))
            total, done = total + reward, terminated or truncated
    return total / episodes

"""`Policy.act` on one observation, against Stable-Baselines3's `predict`."""

import functools

import gymnasium as gym

from timing.results import FASTER, Result
from timing.turns import Clock, Settings, seconds_per_call, take_turns
from timing.workloads import WORKLOADS, import_sb3

TARGETS = {"torch": 2.0, "tf": 1.2, "numpy": 10.0}


def compare(settings: Settings) -> list[Result]:
    contenders = {name: functools.partial(_act, name) for name in ("sb3", *TARGETS)}
    rates = {name: [lap.note for lap in laps] for name, laps in take_turns(contenders, settings.laps).items()}
    return [
        Result(FASTER, "act on one observation", name, "calls/s", rates[name], rates["sb3"], at_least=target)
        for name, target in TARGETS.items()
    ]


def _act(name: str, clock: Clock) -> None:
    workload = WORKLOADS["ppo"]
    env = gym.make("CartPole-v1")
    if name == "sb3":
        act = import_sb3().PPO(env=env, device="cpu", **workload.sb3 | {"batch_size": 128}).predict
    else:
        import twinrl

        model = twinrl.build(workload.model, env.observation_space, env.action_space, backend=name)
        act = twinrl.Policy(model).act
    call = functools.partial(act, env.reset(seed=0)[0], deterministic=False)
    for _ in range(20):
        call()
    while True:
        clock.lap(1 / seconds_per_call(call, 0.25))

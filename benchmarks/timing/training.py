"""Training against Stable-Baselines3. The clock sits in the environment, so both are timed alike."""

import functools
from typing import Any

import gymnasium as gym

from timing.results import CEILING, FASTER, START_UP, Result
from timing.turns import FRAMEWORKS, Clock, Lap, Settings, seconds_per_call, take_turns
from timing.workloads import WORKLOADS, Workload, import_sb3

_STEPS_NEVER_REACHED = 10**8


class Stopwatch:
    """Ends a lap after `warm_up` steps of all copies and their updates, and then after every `lap` more."""

    def __init__(self, workload: Workload, clock: Clock) -> None:
        self.updates = 0
        self._workload, self._clock, self._steps_left = workload, clock, workload.warm_up

    def make_env(self) -> gym.Env:
        return _Watched(self._workload.make_env(), self)

    def tick(self) -> None:
        if not self._steps_left:
            self._clock.lap(self.updates)
            self._steps_left = self._workload.lap
        self._steps_left -= 1


class _Watched(gym.Wrapper):
    def __init__(self, env: gym.Env, stopwatch: Stopwatch) -> None:
        super().__init__(env)
        self._tick = stopwatch.tick

    def step(self, action: Any) -> Any:
        self._tick()
        return self.env.step(action)


def train_twinrl(workload: Workload, backend: str, settings: Settings, clock: Clock) -> None:
    """A whole run, as a user would start it: with a run folder, metrics and checks for NaN."""
    import twinrl
    from twinrl import backends

    backends.load(backend).start()
    clock.lap()
    stopwatch = Stopwatch(workload, clock)

    def count_updates(report: Any) -> None:
        stopwatch.updates = int(report.metrics["updates"])

    config = {
        "env": stopwatch.make_env,
        "model": workload.model,
        "algorithm": workload.algorithm,
        "steps": _STEPS_NEVER_REACHED,
        "log_every": workload.warm_up,
        "checkpoint_every": _STEPS_NEVER_REACHED,
        "evaluation": None,
    }
    twinrl.train(config, backend=backend, device=settings.device, out=clock.folder, callback=count_updates)


def train_sb3(workload: Workload, settings: Settings, clock: Clock) -> None:
    stable_baselines3 = import_sb3()
    import sb3_contrib
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    clock.lap()
    if settings.device == "gpu" and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU.")
    stopwatch = Stopwatch(workload, clock)
    env = make_vec_env(stopwatch.make_env, workload.algorithm["num_envs"], seed=0)
    learner = getattr(stable_baselines3, workload.sb3_class, None) or getattr(sb3_contrib, workload.sb3_class)
    model = learner(env=env, seed=0, device="cuda" if settings.device == "gpu" else "cpu", **workload.sb3)

    def count_update(*_: object) -> None:
        stopwatch.updates += 1

    getattr(model, "critic", model.policy).optimizer.register_step_post_hook(count_update)
    model.learn(_STEPS_NEVER_REACHED)


def step_alone(workload: Workload, clock: Clock) -> None:
    """The environment with random actions and no learner: one by one, and in its own vector form."""
    env = workload.make_env()
    vector = gym.make_vec(
        env.spec.id, workload.algorithm["num_envs"], vectorization_mode="vector_entry_point"
    )
    env.reset(seed=0)
    vector.reset(seed=0)
    batches = [vector.action_space.sample() for _ in range(100)]

    def one_by_one() -> None:
        for batch in batches:
            for action in batch:
                if any(env.step(action)[2:4]):
                    env.reset()

    def all_at_once() -> None:
        for batch in batches:
            vector.step(batch)

    forms = {
        "stepped one by one": one_by_one,
        f"in its own vector form ({vector.num_envs} copies)": all_at_once,
    }
    while True:
        clock.lap(
            {name: 100 * vector.num_envs / seconds_per_call(call, 0.15) for name, call in forms.items()}
        )


def compare(name: str, settings: Settings) -> list[Result]:
    workload = WORKLOADS[name]
    contenders = {"sb3": functools.partial(train_sb3, workload, settings)}
    contenders |= {each: functools.partial(train_twinrl, workload, each, settings) for each in FRAMEWORKS}
    if name == "ppo":
        contenders["alone"] = functools.partial(step_alone, workload)
    laps = take_turns(contenders, 2 + settings.laps)
    _check_equal_work(workload, laps)
    rates = {each: [workload.lap / lap.seconds for lap in laps[each][2:]] for each in ("sb3", *FRAMEWORKS)}
    results = []
    for backend, target in zip(FRAMEWORKS, workload.targets, strict=True):
        row = functools.partial(Result, subject=backend, unit="steps/s", values=rates[backend])
        results.append(row(FASTER, workload.title, references=rates["sb3"], at_least=target))
        for form in laps["alone"][0].note if "alone" in laps else ():
            alone = [lap.note[form] for lap in laps["alone"][2:]]
            results.append(row(CEILING, f"{workload.title}, against CartPole {form}", references=alone))
        phases = ["imports", f"building, compiling and the first {workload.warm_up:,} steps"]
        for phase, ours, theirs in zip(phases, laps[backend], laps["sb3"], strict=False):
            if phase != "imports" or name == "ppo":
                work = f"{workload.title}: {phase}"
                results.append(Result(START_UP, work, backend, "s", [ours.seconds], [theirs.seconds]))
    return results


def _check_equal_work(workload: Workload, laps: dict[str, list[Lap]]) -> None:
    updates = {name: laps[name][-1].note - laps[name][1].note for name in ("sb3", *FRAMEWORKS)}
    if len(set(updates.values())) > 1 or not updates["sb3"]:
        raise SystemExit(f"{workload.title}: the numbers of gradient steps differ: {updates}.")

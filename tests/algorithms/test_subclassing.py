"""The built-in algorithms can be varied, and use nothing that a user's own could not."""

import ast
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from ci import surface
from examples import auxiliary_loss, distillation, pqn
from tests.training.cases import PPO, SMALL, noisy
from tests.training.toy_envs import Counter, Masked, Toy
from twinrl import algorithms
from twinrl.algorithms import Ppo, Sac
from twinrl.core.graph.action_distribution import ActionDistribution
from twinrl.testing import assert_algorithm
from twinrl.training.runs import RunFolder, read_metrics

EXAMPLES = [Path(module.__file__) for module in (auxiliary_loss, distillation, pqn)]
BUILT_IN = [path for path in Path(algorithms.__file__).parent.glob("*.py") if path.name != "__init__.py"]
PUBLIC_MODULES = ("twinrl", "twinrl.algorithms", "twinrl.exploration", "twinrl.losses", "twinrl.typing")
PUSH = spaces.Box(-1, 1, (1,))


def private_names(source):
    """Return what `source` uses of twinrl that `tests/surface.txt` does not list."""
    promised = {line.rpartition(".")[2] for line in surface.FILE.read_text().splitlines()}
    model = twinrl.build({}, PUSH, PUSH, "numpy")
    owners = [*surface.GIVEN, ActionDistribution, twinrl.Ops, twinrl.Head, twinrl.ModelSpec, model.plan]
    owners += [twinrl.RolloutAlgorithm, twinrl.LogAlgorithm]
    members = {name for owner in owners for name in dir(owner)} | {"vectors", "metrics", "layers", "stepped"}
    # What pydantic and named tuples bring is theirs to promise.
    members -= {*dir(twinrl.Options.__base__), *dir(tuple), "_replace"}
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr in members - promised:
            found.add(node.attr)
        elif isinstance(node, ast.Import):
            found |= {each.name for each in node.names if each.name.startswith("twinrl.")}
        elif isinstance(node, ast.ImportFrom) and node.module in PUBLIC_MODULES:
            found |= {each.name for each in node.names} - set(importlib.import_module(node.module).__all__)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("twinrl"):
            is_a_sibling = Path(sys.modules[node.module].__file__) in BUILT_IN
            found |= set() if is_a_sibling else {node.module}
    return found


@pytest.mark.parametrize("path", BUILT_IN + EXAMPLES, ids=lambda path: path.stem)
def test_it_uses_only_public_names(path):
    assert not private_names(path.read_text())


def test_a_private_name_is_found():
    source = "from twinrl.core.ops import Ops\nlearner.plan.acting_head()\nlearner.write({})"
    assert private_names(source) == {"twinrl.core.ops", "acting_head", "write"}


def train(algorithm, env, out=None, **config):
    config = {"env": env, "algorithm": algorithm, "model": {"encoder": SMALL}, "evaluation": False} | config
    return twinrl.train({"steps": 64, "log_every": 32} | config, "torch", out, progress=False)


LOSSES = [
    (name, method)
    for name in algorithms.__all__
    for method in ("compute_loss", "compute_actor_loss", "compute_critic_loss", "compute_value_loss")
    if hasattr(getattr(algorithms, name), method)
]


@pytest.mark.parametrize(("name", "method"), LOSSES)
def test_a_term_added_to_a_loss_is_in_it_and_the_metrics_stay(name, method, tmp_path, own_registries):
    base = getattr(algorithms, name)

    def one_more(self, learner, network, batch):
        loss = getattr(base, method)(self, learner, network, batch)
        assert tuple(loss.shape) == tuple(batch.reward.shape)
        learner.log(bonus=loss * 0 + 7)
        return loss + 100

    env = noisy(PUSH, spaces.Discrete(2) if name in ("Ppo", "Dqn", "Cql") else PUSH)
    metrics = []
    for cls in (base, type("OneMore", (base,), {"__module__": __name__, method: one_more})):
        out = tmp_path / cls.__name__
        options = {"type": cls, "batch_size": 4} | (
            {"critic": {"hidden": [4]}} if "critic" in cls.model_fields else {}
        )
        if issubclass(cls, twinrl.LogAlgorithm):
            log = twinrl.offline.record(None, env, tmp_path / f"{cls.__name__}.jsonl", episodes=3)
            config = {"algorithm": options, "model": {"encoder": SMALL}, "steps": 2, "holdout": 0}
            twinrl.offline.train(log, config, "torch", out, progress=False)
        else:
            options = PPO | options | {"epochs": 1} if name == "Ppo" else options | {"learning_starts": 28}
            train(options, env, out, steps=32)
        metrics.append({key: values[-1] for key, (_, values) in read_metrics(out).items()})
    plain, varied = metrics
    assert varied.keys() == plain.keys() | {"bonus"}
    assert varied["bonus"] == pytest.approx(7)
    key = method.removeprefix("compute_")
    assert varied[key] == pytest.approx(plain[key] + 100, abs=1e-3)


def test_a_default_declared_again_holds_and_keeps_its_checks(tmp_path, own_registries):
    class Slow(Ppo):
        learning_rate: float = 1e-5
        gamma: float = 0.9
        penalty: twinrl.Schedule = 0.01

    assert Slow().penalty == twinrl.Schedule(start=0.01, end=0.01)
    assert Slow(penalty={"start": 1, "end": 0}).penalty.at(1, 2) == 0.5
    with pytest.raises(twinrl.SpecError, match="gamma: expected less than or equal to 1"):
        Slow(gamma=2)
    train(PPO | {"type": Slow}, Toy, tmp_path)
    saved = RunFolder.read_config(tmp_path)["algorithm"]
    assert (saved["learning_rate"]["start"], saved["entropy_weight"]["start"]) == (1e-5, 0.01)


@pytest.mark.parametrize("memory", [None, {"type": "gru", "size": 4, "prev_actions": 1, "prev_rewards": 1}])
@pytest.mark.parametrize("head", ["actor_critic", "q"])
def test_a_rollouts_rewards_discounts_and_next_observations(memory, head, tmp_path, own_registries):
    class Watching(twinrl.RolloutAlgorithm):
        def update(self, learner, batch):
            ops, count = learner.ops, batch.obs["count"][..., 0]
            reached = learner["model"](batch.next_obs)
            value = ops.max(reached["q_values"], -1) if head == "q" else reached["value"]
            truly_ends = (count % 10 == 2) & (count % 20 < 10)
            errors = {
                "of_reward": batch.reward - count,
                "of_discount": batch.discount - ops.where(truly_ends, 0.0, 0.5 + 0 * count),
                "of_next_obs": batch.next_obs["twice"][..., 0] - 2 * (count + 1),
                "of_next_value": batch.reward + batch.discount * value - batch.returns,
            }
            learner.log(**{name: ops.abs(error) for name, error in errors.items()})
            learner.minimize("model", lambda model: 0 * ops.sum(model(batch.obs)[scores], -1))

    Watching.head, scores = head, "q_values" if head == "q" else "dist_inputs"
    options = {"type": Watching, "gamma": 0.5, "gae_lambda": 0, "normalize_rewards": False, "epochs": 1}
    train(PPO | options | {"batch_size": 16}, Counter, tmp_path, model={"encoder": SMALL, "memory": memory})
    for name in ("of_reward", "of_discount", "of_next_obs", "of_next_value"):
        assert read_metrics(tmp_path)[name][1].max() < 1e-4, name


@pytest.mark.parametrize(
    ("part", "message"), [("twice", "ignores obs.twice.*privileged"), ("cuont", "no part 'cuont'.*count")]
)
def test_a_part_that_no_batch_holds_is_named(part, message, own_registries):
    class Reading(Ppo):
        def compute_loss(self, learner, model, batch):
            return super().compute_loss(learner, model, batch) + batch.obs[part][..., 0]

    with pytest.raises(twinrl.TwinRLError, match=f"test_subclassing.py, line.*{message}"):
        train(
            PPO | {"type": Reading},
            Counter,
            model={"encoder": {"type": "multi_input", "inputs": {"twice": "ignore"}}},
        )


def test_a_part_can_be_replaced_by_its_name(tmp_path, own_registries):
    class Swapping(Ppo):
        def compute_loss(self, learner, model, batch):
            swapped = {**batch.obs, "count": batch.next_obs["count"], "twice": batch.next_obs["twice"]}
            value = model(swapped)["value"]
            learner.log(
                from_next=learner.ops.abs(value - model(batch.next_obs)["value"]),
                from_own=learner.ops.abs(value - model(batch.obs)["value"]),
            )
            return super().compute_loss(learner, model, batch)

    train(PPO | {"type": Swapping}, Counter, tmp_path)
    metrics = read_metrics(tmp_path)
    assert metrics["from_next"][1].max() == 0 < metrics["from_own"][1].max()


def test_ppo_refuses_actions_that_its_policy_did_not_draw(own_registries):
    class Noisy(Ppo):
        def explore(self, model):
            return twinrl.exploration.NoisyActions()

    with pytest.raises(twinrl.SpecError, match="must sample from its policy"):
        train({"type": Noisy}, "Pendulum-v1")


def test_sac_still_tunes_its_temperature_under_a_wholly_new_actor_loss(tmp_path, own_registries):
    class Greedy(Sac):
        def compute_actor_loss(self, learner, model, batch):
            action = model.distribution(model(batch.obs)).mode()
            return -learner["critic"](batch.obs, action=action)["action_values"][..., 0]

    train(
        {"type": Greedy, "learning_starts": 28, "batch_size": 4, "temperature": 1},
        noisy(PUSH, PUSH),
        tmp_path,
        steps=32,
    )
    assert RunFolder.read_checkpoint(tmp_path).state["trainer"]["vectors"]["log_temperature"] < 0


def teacher_of_the_cue(path, head="policy"):
    """Save a model that scores the cue's action with 6, and the other with 0."""
    model = twinrl.build(
        {"encoder": {"type": "mlp", "hidden": []}, "head": head}, *[Toy.action_space] * 2, "numpy"
    )
    twinrl.set_weights(model, twinrl.get_weights(model) | {f"head.{head}.output.kernel": 6 * np.eye(2)})
    twinrl.save(model, path)
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["predicting_ppo", "distill", "pqn"])
def test_an_example_agrees_resumes_and_learns(name, tmp_path):
    env = Masked if name == "pqn" else Toy
    algorithm = {"type": name, "num_envs": 2, "rollout_steps": 16, "batch_size": 16, "learning_rate": 0.01}
    algorithm |= {"teacher": teacher_of_the_cue(tmp_path / "teacher")} if name == "distill" else {}
    assert_algorithm(algorithm | {"epochs": 1}, env)
    model = train(algorithm, env, model=None, steps=320)
    assert min(twinrl.evaluate(twinrl.convert(model, "numpy"), env, episodes=8).returns) == 1


def test_a_teacher_stays_as_it_is_and_gives_values_in_the_runs_units(tmp_path, own_registries):
    teacher = twinrl.load(teacher_of_the_cue(tmp_path / "teacher", "q"), "numpy")

    class Comparing(Ppo):
        def networks(self, model):
            return {"teacher": teacher}

        def compute_loss(self, learner, model, batch):
            best = learner.ops.max(learner["teacher"](batch.obs)["q_values"], -1)
            learner.log(in_rewards=best / learner.ops.max(batch.reward))
            return super().compute_loss(learner, model, batch)

    train(PPO | {"type": Comparing, "batch_size": 32}, Toy, tmp_path / "run")
    assert_allclose(read_metrics(tmp_path / "run")["in_rewards"][1], 6, rtol=1e-5)

    class Training(Comparing):
        def update(self, learner, batch):
            learner.minimize("teacher", lambda teacher: teacher(batch.obs)["q_values"][..., 0])

    with pytest.raises(twinrl.TwinRLError, match="teacher is a saved model, which stays as it is"):
        train(PPO | {"type": Training}, Toy)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (PUSH, spaces.Box(-2, 2, (1,)), "acts in"),
        (spaces.Box(-1, 1, (2,)), PUSH, "observes"),
        (spaces.Box(-100, 100, (1,)), PUSH, "observes"),
        (spaces.Dict(x=PUSH), PUSH, "observes"),
    ],
)
def test_a_teacher_with_other_spaces_is_refused(observations, actions, message, tmp_path):
    twinrl.save(twinrl.build({"head": "policy"}, observations, actions, "numpy"), tmp_path / "teacher")
    with pytest.raises(twinrl.SpecError, match=f"algorithm.teacher: this model {message}"):
        train({"type": "distill", "teacher": str(tmp_path / "teacher")}, noisy(PUSH, PUSH), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_teacher_from_behind_other_wrappers_is_refused(tmp_path):
    wrapped = {"id": "CartPole-v1", "wrappers": ["FlattenObservation"]}
    train(PPO, wrapped, tmp_path / "teacher")
    with pytest.raises(twinrl.SpecError, match=r"trained with the wrappers.*FlattenObservation"):
        train({"type": "distill", "teacher": str(tmp_path / "teacher")}, "CartPole-v1")

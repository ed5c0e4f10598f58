"""Algorithms train a head by the loss that it brings."""

import math
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twinrl
from examples.iqn import Iqn
from tests.core.heads.own_heads import TwoHot
from tests.models import RAW, THREE, VECTOR
from tests.offline import small_mdp
from tests.offline.test_learning import EXACT, q_table
from tests.training.cases import DQN, PPO, SMALL
from twinrl import offline
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.q_learning import td_loss
from twinrl.core.learning.batches import ReplayBatch, RolloutBatch
from twinrl.core.model.plan import Plan
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.runs import read_metrics

EXAMPLES = Path(__file__).parents[2] / "examples" / "training"
QUANTILES = {"type": "q", "quantiles": 2}


def routed(head):
    return {"type": "routed", "tag": {"index": 0}, "routes": [head, head]}


def loss_of_one_step(ops, head):
    """Action 1 has the quantiles 0 and 3. Its targets are 1 + 0.5 * (-1, 6), which are 0.5 and 4."""

    def outputs(quantiles):
        values = {"quantiles": [quantiles], "q_values": [np.mean(quantiles, 1)], "fractions": [[0.25, 0.75]]}
        return {name: ops.asarray(np.array(x, float)) for name, x in values.items()}

    return td_loss(
        ops,
        Plan({"head": head}, VECTOR, THREE),
        outputs([[9, 9], [0, 3], [7, 7]]),
        ReplayBatch({}, ops.asarray([1], "int"), ops.asarray([1.0]), ops.asarray([0.5]), {}),
        outputs([[8, 8], [5, 5], [-1, 6]]),
        ops.asarray([2], "int"),
        "mse",
    )


@pytest.mark.parametrize("head", [QUANTILES, routed(QUANTILES), Iqn], ids=["q", "routed", "iqn"])
def test_quantiles_take_the_quantile_huber_loss(ops, head):
    loss, error, q = map(ops.to_numpy, loss_of_one_step(ops, head))
    assert_allclose([loss, error, q], [[0.890625], [0.890625], [1.5]])


def test_a_loss_that_is_already_averaged_is_refused():
    class Averaged(Iqn):
        def q_loss(self, ops, transition):
            return ops.mean(super().q_loss(ops, transition))

    with pytest.raises(twinrl.SpecError, match=r"Averaged\.q_loss must give one loss for each step"):
        loss_of_one_step(NUMPY_OPS, Averaged)


@pytest.mark.parametrize("head", [TwoHot, routed(TwoHot)], ids=["alone", "routed"])
def test_a_value_takes_its_heads_loss(head):
    plan = Plan({"head": head}, VECTOR, THREE)
    outputs = {"value": np.zeros(1), "value_logits": np.log([[0.125, 0.125, 0.5, 0.125, 0.125]])}
    batch = RolloutBatch(**dict.fromkeys(RolloutBatch._fields) | {"returns": np.array([0.5])})
    learner = Learner(NUMPY_OPS, {}, {}, gradient=None, host=None, plan=plan, batch_shape=(1,), weight=None)
    # The return lies a quarter of the way from the bin at 0 to that at 2.
    assert_allclose(learner.value_loss(outputs, batch), [0.75 * math.log(2) + 0.25 * math.log(8)])
    with pytest.raises(twinrl.SpecError, match=r"value_clip: .* has its own value_loss"):
        learner.value_loss(outputs, batch, clip=0.2)


RUNS = {
    "two_hot": {"model": {"encoder": SMALL, "head": "two_hot", "value_tower": "separate"}, "algorithm": PPO},
    "quantiles with memory": {
        "model": {
            "encoder": SMALL,
            "memory": {"type": "gru", "size": 4},
            "head": QUANTILES | {"dueling": True, "noisy": True},
        },
        "algorithm": DQN | {"prioritized": True, "sequence_length": 3, "burn_in": 1},
    },
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_moves_every_weight_of_the_head(name, tmp_path):
    config = {"env": "CartPole-v1", "steps": 64, "evaluation": False, **RUNS[name]}
    twinrl.train(config, "torch", tmp_path)
    model = twinrl.load(tmp_path, "numpy")
    initial = model.plan.initial_weights()
    trained = twinrl.get_weights(model)
    assert [key for key in initial if key.startswith("head.") and (initial[key] == trained[key]).all()] == []


@pytest.mark.slow
def test_the_iqn_example_trains_alike_on_both_backends(cli, tmp_path):
    losses = []
    for framework in ("torch", "tf"):
        out = tmp_path / framework
        status, _, errors = cli(
            "train", EXAMPLES / "iqn-cartpole.yaml", "--steps", 1200, "--backend", framework, "--out", out
        )
        assert status == 0, errors
        _, logged = read_metrics(out)["loss"]
        losses.append(logged[-1])
    assert losses[0] > 0
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)


@pytest.mark.slow
def test_ppo_learns_to_point(tmp_path):
    twinrl.train(EXAMPLES / "ppo-pointer.yaml", "torch", tmp_path, steps=8000)
    _, returns = read_metrics(tmp_path)["return"]
    assert returns[-1] > 12  # Chance is 5.8, and the best 20.


def test_offline_training_finds_the_means_of_the_quantiles():
    model = {"encoder": RAW, "head": {"type": "q", "quantiles": 3}}
    config = EXACT | {"model": model, "steps": 300, "batch_size": 512, "reward_burnin": 300}
    trained = offline.train(small_mdp.exact_log(1.0), config, "torch")
    assert_allclose(q_table(trained), small_mdp.REWARD, atol=0.05)


class OwnDqn(twinrl.Algorithm):
    experience = "replay"
    head = "q"
    targets = ("model",)

    def update(self, learner, batch):
        next_outputs = learner.target("model")(batch.next_obs)
        next_action = learner.ops.argmax(next_outputs["q_values"])
        learner.minimize(
            "model", lambda model: learner.q_loss(model(batch.obs), batch, next_outputs, next_action)
        )
        learner.polyak_update("model", 0.1)


def train_briefly(algorithm, head, framework):
    options = {"learning_starts": 16, "batch_size": 8, "train_every": 4, "n_step": 1, "max_grad_norm": None}
    config = {
        "env": "CartPole-v1",
        "algorithm": algorithm | options | {"normalize_rewards": "auto"},
        "model": {"encoder": {"type": "mlp", "hidden": [4]}, "head": head},
        "steps": 32,
        "evaluation": False,
    }
    return twinrl.get_weights(twinrl.train(config, framework, progress=False))


@pytest.mark.parametrize("head", ["q", QUANTILES], ids=["huber", "quantiles"])
def test_an_own_algorithm_gets_the_loss_that_dqn_uses(head):
    expected = train_briefly({"type": "dqn", "double": False, "target_update_rate": 0.1}, head, "torch")
    for name, weight in train_briefly({"type": OwnDqn}, head, "torch").items():
        assert_allclose(weight, expected[name], atol=1e-7)


class WrongShape(Iqn):
    def q_loss(self, ops, transition):
        return transition.reward + transition.of_action("quantiles")[:, :3]


class ReadsAValue(Iqn):
    def q_loss(self, ops, transition):
        return float(ops.max(transition.reward)) * transition.of_action("q_values")


@pytest.mark.parametrize(
    ("head", "cause"), [(WrongShape, "Error"), (ReadsAValue, "cannot read a tensor's value")]
)
def test_a_mistake_in_a_heads_loss_is_reported_at_its_line(head, cause, framework):
    line = head.q_loss.__code__.co_firstlineno + 1
    with pytest.raises(twinrl.TwinRLError, match=rf"test_head_losses.py, line {line}: .*{cause}"):
        train_briefly({"type": "dqn"}, head, framework)

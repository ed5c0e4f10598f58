"""What a run with `init` takes from the saved model."""

import json

import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.training.cases import DQN, PPO, noisy

VECTOR, TWO = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
NARROW = {"encoder": {"type": "mlp", "hidden": [5], "activation": "elu"}, "value_tower": "separate"}


def saved(tmp_path, spec, observations=VECTOR, actions=TWO):
    model = twinrl.build(spec, observations, actions, "numpy")
    twinrl.save(model, tmp_path / "saved")
    return model


def train(tmp_path, observations=VECTOR, actions=TWO, algorithm=PPO, only=None, **settings):
    init = {"from": tmp_path / "saved", "only": only, "critic_updates": 0}
    config = {"env": noisy(observations, actions), "algorithm": algorithm, "init": init, "evaluation": False}
    return twinrl.train(config | settings, "torch", steps=32, progress=False)


def test_a_spec_that_only_freezes_a_part_is_otherwise_the_saved_one(tmp_path):
    before = twinrl.get_weights(saved(tmp_path, NARROW))
    after = twinrl.get_weights(train(tmp_path, model={"freeze": ["encoder"]}))
    assert_array_equal(after["encoder.layers.0.kernel"], before["encoder.layers.0.kernel"])
    assert (after["head.policy.output.kernel"] != before["head.policy.output.kernel"]).any()


def test_the_options_that_a_written_part_leaves_out_are_the_saved_ones(tmp_path):
    actions = spaces.Box(16, 30, (1,))
    saved(tmp_path, NARROW | {"preprocessors": [{"type": "normalize", "clip": 3}]}, actions=actions)
    model = {"encoder": "mlp", "preprocessors": ["normalize"], "head": {"distribution": "gaussian"}}
    spec = train(tmp_path, actions=actions, model=model).spec
    assert (spec.encoder.activation, spec.preprocessors[0].clip, spec.preprocessors[0].epsilon) == (
        "elu",
        3,
        1e-8,
    )
    assert not spec.head.distribution.options.rescale


@pytest.mark.parametrize("only", [None, ["encoder"]])
def test_a_renamed_part_of_the_observation_is_refused(only, tmp_path):
    saved(tmp_path, {}, spaces.Dict(goal=VECTOR, position=VECTOR))
    with pytest.raises(
        twinrl.TwinRLError, match=r"reads obs\.goal, obs\.position, but .* obs\.position, obs\.target"
    ):
        train(tmp_path, spaces.Dict(position=VECTOR, target=VECTOR), only=only)


def test_a_renamed_part_of_the_action_is_refused_unless_the_head_is_left(tmp_path):
    saved(tmp_path, {}, actions=spaces.Dict(gas=VECTOR, steer=VECTOR))
    renamed = spaces.Dict(steer=VECTOR, throttle=VECTOR)
    with pytest.raises(twinrl.TwinRLError, match="no part 'gas'"):
        train(tmp_path, actions=renamed)
    assert train(tmp_path, actions=renamed, only=["encoder"]).action_space == renamed


def test_saved_q_values_keep_their_units_when_the_run_finds_its_own(tmp_path):
    before = saved(tmp_path, {"head": {"type": "q", "dueling": True}})
    env = {"factory": noisy(VECTOR, TWO), "reward_clip": 0.01}
    after = train(tmp_path, algorithm=DQN | {"learning_rate": 0}, env=env)
    assert twinrl.get_weights(after)["head.value_scale"] != 1
    rows = [[0.3, -0.2], [1.0, 0.5]]
    assert_allclose(
        twinrl.predict(after, rows)["q_values"], twinrl.predict(before, rows)["q_values"], atol=1e-5
    )


def saved_init(run):
    return json.loads((run / "config.json").read_text())["init"]


def deeper(*inserted):
    layers = [{"type": "dense", "units": 5}, *inserted, {"type": "dense", "units": 5}]
    return {"encoder": {"type": "stack", "layers": layers}}


@pytest.mark.parametrize(("inserted", "is_warm"), [("relu", True), ("layer_norm", False)])
def test_an_inserted_layer_shifts_no_weights_and_only_the_saved_policy_is_protected(
    inserted, is_warm, tmp_path, capsys
):
    before = twinrl.get_weights(saved(tmp_path, deeper()))
    config = {
        "env": noisy(VECTOR, TWO),
        "algorithm": PPO | {"learning_rate": 0},
        "init": tmp_path / "saved",
        "model": deeper(inserted),
        "evaluation": False,
    }
    after = twinrl.get_weights(twinrl.train(config, "torch", tmp_path / "run", steps=32))
    assert_array_equal(after["encoder.layers.2.kernel"], before["encoder.layers.1.kernel"])
    assert saved_init(tmp_path / "run")["warm_start"] == is_warm
    assert ("start afresh: encoder.layers.1." in capsys.readouterr().err) != is_warm
    twinrl.train(config, "torch", resume=tmp_path / "run", steps=64, progress=False)


@pytest.mark.parametrize("algorithm", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_model_with_no_head_starts_the_encoder(algorithm, tmp_path):
    before = twinrl.get_weights(saved(tmp_path, deeper() | {"head": None}))
    model = train(tmp_path, algorithm=algorithm, model={"freeze": ["encoder"]})
    assert model.spec.preprocessors == ()
    for name, x in before.items():
        assert_array_equal(twinrl.get_weights(model)[name], x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": deeper({"type": "dense", "units": 5})}, "the match is ambiguous"),
        ({"model": deeper("layer_norm") | {"freeze": ["encoder"]}}, "no saved weight fits encoder.layers.1"),
        ({"model": {"encoder": {"type": "mlp", "hidden": [7]}}}, "none of the saved weights fits this model"),
        ({"model": {"encoder": "multi_input"}, "only": ["head"]}, "none of the saved weights fits head"),
    ],
)
def test_a_start_that_would_not_be_what_was_asked_for_is_refused(settings, message, tmp_path):
    saved(tmp_path, deeper())
    with pytest.raises(twinrl.SpecError, match=f"init: {message}"):
        train(tmp_path, **settings)


def test_an_imported_backbone_starts_a_run_and_takes_a_new_node(tmp_path):
    class Branches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)

        def forward(self, x):
            return self.left(x) * torch.sigmoid(self.right(x))

    torch.manual_seed(0)
    source = Branches()
    backbone, _ = twinrl.import_native(source, VECTOR, TWO, backend="numpy", head=None)
    twinrl.save(backbone, tmp_path / "saved")
    encoder = backbone.spec.to_dict()["encoder"]
    encoder["layers"] = [*encoder["layers"], {"type": "dense", "units": 3, "name": "added"}]
    weights = twinrl.get_weights(
        train(tmp_path, algorithm=PPO | {"learning_rate": 0}, model={"encoder": encoder})
    )
    for name, layer in source.named_children():
        assert_array_equal(weights[f"encoder.layers.{name}.kernel"], layer.weight.detach().numpy().T)

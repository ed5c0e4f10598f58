"""Self-attention inside a set, against `torch.nn.TransformerEncoderLayer`."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import RAW, THREE, VECTOR, build, call, gradients, normal

LENGTHS = np.array([3, 1, 0])


def attending(backend="numpy", max_length=4, **attention):
    encoder = {"type": "set", "max_length": max_length, "element": RAW, "pool": "sum", "attention": attention}
    return build({"encoder": encoder, "head": None}, spaces.Sequence(VECTOR), THREE, backend)


def torch_block(model, index):
    prefix = f"encoder.attention.{index}."
    own = {name.removeprefix(prefix): torch.tensor(x) for name, x in twinrl.get_weights(model).items()}
    state = {
        "self_attn.in_proj_weight": torch.cat(
            [own[f"{name}.kernel"].T for name in ("query", "key", "value")]
        ),
        "self_attn.in_proj_bias": torch.zeros(12),
    }
    for theirs, ours in {"self_attn.out_proj": "output", "linear1": "mlp_in", "linear2": "mlp_out"}.items():
        state |= {f"{theirs}.weight": own[f"{ours}.kernel"].T, f"{theirs}.bias": own[f"{ours}.bias"]}
    for theirs, ours in {"norm1": "attention_norm", "norm2": "mlp_norm"}.items():
        state |= {f"{theirs}.weight": own[f"{ours}.scale"], f"{theirs}.bias": own[f"{ours}.offset"]}
    block = torch.nn.TransformerEncoderLayer(4, 2, 4, dropout=0, norm_first=True, dtype=torch.float64)
    block.load_state_dict(state)
    return block


def test_it_equals_torchs_blocks_on_the_real_items_whatever_the_padding_holds(backend):
    model, values = attending(backend, heads=2, layers=2), normal(3, 4, 4)
    blocks = torch.nn.Sequential(torch_block(model, 0), torch_block(model, 1))
    expected = [blocks(torch.tensor(values[row, : LENGTHS[row]])).sum(0).detach() for row in (0, 1)]
    values[np.arange(4) >= LENGTHS[:, None]] = np.nan
    obs = {"values": values, "length": LENGTHS}
    assert_allclose(call(model, obs)["features"], [*expected, np.zeros(4)], atol=1e-10)
    if backend != "numpy":
        assert all(
            np.isfinite(x).all() for x in gradients(model, lambda model: model(obs)["features"]).values()
        )


def test_the_order_of_the_items_does_not_matter():
    model, values = attending(), normal(1, 4, 4)
    found = [
        call(model, {"values": values[:, order], "length": [3]}) for order in ([0, 1, 2, 3], [2, 0, 1, 3])
    ]
    assert_allclose(found[0]["features"], found[1]["features"])


def test_what_does_not_fit_is_refused_with_its_place():
    with pytest.raises(twinrl.SpecError, match=r"encoder\.attention: 3 heads do not divide the 4 features"):
        attending(heads=3)
    with pytest.raises(twinrl.SpecError, match=r"encoder\.attention: .* Lower max_length"):
        attending(max_length=10_000)

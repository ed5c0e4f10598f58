import errno
import json
import os
import sys

import numpy as np
import pytest
from gymnasium import spaces
from safetensors.numpy import load_file, save_file

import twinrl
from tests.models import IMAGE, build
from twinrl import storage


@pytest.fixture
def saved(tmp_path):
    twinrl.save(build({"encoder": {"type": "mlp", "hidden": [3]}}), tmp_path / "m")
    return tmp_path / "m"


def edit(folder, change):
    description = json.loads((folder / "model.json").read_text())
    change(description)
    (folder / "model.json").write_text(json.dumps(description))


def edit_weights(folder, change):
    weights = load_file(folder / "weights.safetensors")
    change(weights)
    save_file(weights, folder / "weights.safetensors")


def content(model):
    return [twinrl.get_weights(model), model.spec.to_dict(), repr(model.observation_space)]


def cut(file):
    file.write_bytes(file.read_bytes()[:-9])


def test_the_saved_spec_leaves_nothing_to_a_default(tmp_path):
    twinrl.save(build({}, IMAGE), tmp_path / "m")
    description = json.loads((tmp_path / "m" / "model.json").read_text())
    assert description["format_version"] == 2
    assert all(
        description["spec"]["encoder"][key]
        for key in ("filters", "padding", "channels", "hidden", "activation")
    )
    assert description["spec"]["head"]["distribution"] == {"type": "categorical"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: cut(m / "weights.safetensors"), "weights.safetensors: truncated or damaged"),
        (lambda m: cut(m / "model.json"), "model.json: truncated or damaged"),
        (lambda m: (m / "weights.safetensors").unlink(), "weights.safetensors: no such file"),
        (lambda m: (m / "model.json").unlink(), "not a saved model"),
        (
            lambda m: edit(m, lambda d: d.update(format_version=3)),
            "format version 3, and this twinrl reads up to 2",
        ),
        (lambda m: edit(m, lambda d: d.update(spec="/dev/zero")), "damaged"),
        (lambda m: edit(m, lambda d: d["spec"]["encoder"].update(activation="relu")), "damaged or edited"),
        (lambda m: edit(m, lambda d: d.pop("action_space")), "'action_space' is missing"),
        (lambda m: edit(m, lambda d: d["observation_space"].update(shape=[10**6] * 2)), "over the limit"),
        (
            lambda m: edit_weights(m, lambda w: w.pop("encoder.layers.0.bias")),
            "encoder.layers.0.bias is missing",
        ),
        (
            lambda m: edit_weights(m, lambda w: w.update({"encoder.layers.0.bias": np.ones(9)})),
            "expected the shape",
        ),
        (lambda m: edit_weights(m, lambda w: w.update({"encoder.layers.0.bias": np.ones(3)})), "checksum"),
    ],
)
def test_damage_is_named(saved, damage, message):
    damage(saved)
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.load(saved, "numpy")


def test_loading_never_imports_what_a_file_names(saved):
    edit(saved, lambda d: d["spec"].update(encoder={"type": "tabnanny"}))
    with pytest.raises(twinrl.SpecError, match=r"twinrl.register_encoder\('tabnanny'"):
        twinrl.load(saved, "numpy")
    assert "tabnanny" not in sys.modules


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_random_corruption_gives_an_error_or_the_same_model(saved, name):
    rng, whole = np.random.default_rng(0), (saved / name).read_bytes()
    expected, refused = content(twinrl.load(saved, "numpy")), 0
    for _ in range(200):
        data = bytearray(whole)
        data[rng.integers(len(data))] = rng.choice(list(b'0129-e"[]{},:nx\xff'))
        (saved / name).write_bytes(data)
        try:
            np.testing.assert_equal(content(twinrl.load(saved, "numpy")), expected)
        except twinrl.TwinRLError:
            refused += 1
    assert refused > 150


def test_a_failed_save_leaves_the_old_model_and_no_litter(saved, monkeypatch):
    def full(path, arrays):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = twinrl.get_weights(twinrl.load(saved, "numpy"))
    monkeypatch.setattr(storage, "write_arrays", full)
    with pytest.raises(twinrl.TwinRLError, match="No space left"):
        twinrl.save(build({}), saved)
    np.testing.assert_equal(twinrl.get_weights(twinrl.load(saved, "numpy")), before)
    assert os.listdir(saved.parent) == ["m"]


def test_saving_replaces_a_model_and_nothing_else(saved):
    twinrl.save(build({"head": "q"}), saved)
    assert twinrl.load(saved, "numpy").spec.head.type == "q"
    (saved / "notes.txt").write_text("mine")
    for path in (saved, saved / "notes.txt"):
        with pytest.raises(FileExistsError, match="Choose another path"):
            twinrl.save(build({}), path)
    assert (saved / "notes.txt").read_text() == "mine"


def test_a_resolved_spec_may_pass_the_limits_of_a_typed_one(tmp_path):
    space = IMAGE
    for _ in range(55):
        space = spaces.Dict(a=space)
    twinrl.save(model := build({}, space), tmp_path / "m")
    assert twinrl.load(tmp_path / "m", "numpy").spec == model.spec


def test_a_spec_that_is_called_model_json_is_not_replaced(tmp_path):
    (tmp_path / "model.json").write_text('{"head": "q"}')
    with pytest.raises(FileExistsError, match=r"holds model\.json"):
        twinrl.save(build({}), tmp_path)


def test_a_damaged_model_is_replaced(saved):
    cut(saved / "model.json")
    twinrl.save(build({"head": "q"}), saved)
    assert twinrl.load(saved, "numpy").spec.head.type == "q"


def test_another_layout_of_the_description_is_no_damage(saved):
    before, file = content(twinrl.load(saved, "numpy")), saved / "model.json"
    text = json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True)
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    np.testing.assert_equal(content(twinrl.load(saved, "numpy")), before)


def test_a_model_that_is_replaced_while_it_is_read_opens_whole(saved, monkeypatch):
    read, newer = storage.read_arrays, build({"head": "q"})

    def replace_first(path):
        twinrl.save(newer, saved)
        return read(path)

    monkeypatch.setattr(storage, "read_arrays", replace_first)
    np.testing.assert_equal(content(twinrl.load(saved, "numpy")), content(newer))


def test_a_folder_of_seeds_points_to_one_of_its_runs(tmp_path):
    twinrl.save(build({}), tmp_path / "seed-3" / "model")
    with pytest.raises(twinrl.TwinRLError, match=r"one run for each seed.*seed-3"):
        twinrl.load(tmp_path)


@pytest.mark.parametrize("name", ["weights.safetensors", "model.json"])
def test_a_users_file_with_the_name_of_ours_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("head: q  # mine")
    with pytest.raises(FileExistsError, match=f"holds {name}"):
        twinrl.save(build({}), tmp_path)


def test_a_runs_own_model_is_replaced_only_by_force(saved):
    best = saved.rename(saved.with_name("best"))
    (best.parent / "run.json").write_text("{}")
    with pytest.raises(FileExistsError, match="force=True"):
        twinrl.save(build({"head": "q"}), best)
    twinrl.save(build({"head": "q"}), best, force=True)
    assert twinrl.load(best, "numpy").spec.head.type == "q"

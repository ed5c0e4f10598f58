"""The C export as its users build it. `tests/interop/export/test_formats.py` runs every built-in type through it."""

import dataclasses
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import twinrl
from tests.interop.runtimes import STRICT_GCC, open_export
from tests.models import THREE, VECTOR, build
from tests.parity.catalogue import SMALL
from twinrl.interop.export.c.interface import Interface

HOSTILE_KEY = '*/\n#error "é" /* ??/'
FROM_CPP = """
#include <cstdio>
#include "other.h"
#include "policy.h"

int main() {
    policy_state state;
    policy_inputs in = {};
    policy_outputs out;
    in.obs_error_u00e9[0] = 1;
    in.action_mask[1] = in.action_mask[2] = true;
    for (int episode = 0; episode < 2; ++episode) {
        policy_reset(&state);
        for (int step = 0; step < 2; ++step) {
            policy_act(&state, &in, &out);
            in.prev_action = out.action;
            std::printf("%.9g ", out.q_values[2]);
        }
    }
    return policy_self_test() + other_self_test();
}
"""


class FirstPart(twinrl.Encoder):
    def build(self, scope, space):
        return lambda call, obs: obs[0], 4


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def model():
    space = spaces.Dict({HOSTILE_KEY: VECTOR, "items": spaces.Sequence(THREE), "task": spaces.Discrete(2)})
    embedded = {"type": "stack", "layers": [{"type": "embedding", "size": 3}]}
    spec = {
        "encoder": {"type": "multi_input", "inputs": {"items": {"type": "set", "element": embedded}}},
        "memory": {"type": "gru", "size": 6, "prev_actions": 1},
        "head": {"type": "routed", "tag": {"key": "task"}, "routes": [{"type": "q", "hidden": [5]}] * 2},
    }
    return build(spec, space, THREE, dtype="float32")


@pytest.fixture(scope="module")
def done(model, tmp_path_factory):
    return twinrl.export(model, tmp_path_factory.mktemp("c") / "policy", "c", action_mask=True)


@pytest.mark.slow
def test_wrong_inputs_are_reported_and_the_sanitisers_find_nothing(done):
    program = open_export(done, ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"])
    assert program.self_test() == 0
    inputs = {name: np.zeros((6, *shape), dtype) for name, (dtype, shape) in done.inputs.items()}
    inputs["action_mask"][:5, 1] = True
    inputs["obs_items_length"][:] = [2, 2**62, -1, 2, 2, 2]
    inputs["obs_items_values"][3, 0] = 2**40
    inputs["obs_task"][4] = -(2**63)
    assert_array_equal(program(inputs)["action"], [1, -1, -1, -1, -1, -1])


@pytest.mark.slow
def test_two_exports_link_into_one_cpp_program_which_acts_as_the_model_does(
    model, done, tmp_path, monkeypatch
):
    with_an_unread_input = build({"encoder": FirstPart()}, spaces.Tuple([VECTOR, VECTOR]))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match=r"the C is unchecked.*other_self_test\(\)"):
        other = twinrl.export(with_an_unread_input, tmp_path / "other", "c")
    assert np.isnan(other.error)

    monkeypatch.chdir(tmp_path)
    run(*STRICT_GCC, "-std=c99", "-O2", "-c", *done.path.glob("*.c"), *other.path.glob("*.c"))
    (tmp_path / "main.cpp").write_text(FROM_CPP)
    includes = ("-I", done.path, "-I", other.path)
    run("g++", "-Wall", "-Wextra", "-Werror", "-pedantic", *includes, "main.cpp", *tmp_path.glob("*.o"))
    found = np.float32(run("./a.out").split())

    policy = twinrl.Policy(model)
    obs = {HOSTILE_KEY: np.float32([[1, 0, 0, 0]]), "items": [()], "task": [0]}
    first = policy.step(obs, action_mask=[[0, 1, 1]])
    timed = {HOSTILE_KEY: np.float32([[[1, 0, 0, 0]] * 2]), "items": [[(), ()]], "task": [[0, 0]]}
    expected = twinrl.predict(model, timed, prev_action=[[0, first.action[0]]])["q_values"][0, :, 2]
    assert found == pytest.approx([*expected, *expected], abs=1e-5)


@pytest.mark.slow
def test_it_needs_only_libm_and_the_memory_that_it_reports(done, tmp_path):
    run(*STRICT_GCC, "-std=c99", "-fstack-usage", "-c", done.path / "policy.c", cwd=tmp_path)
    symbols = [line.split() for line in run("nm", "-S", tmp_path / "policy.o").splitlines()]
    needed = {symbol[-1] for symbol in symbols if symbol[-2] == "U"} - {"__stack_chk_fail"}
    assert {name for name in needed if not name.endswith("f")} <= {"memcpy", "memset"}
    assert not [symbol for symbol in symbols if symbol[-2] in "bBdD"]
    constants = sum(int(symbol[1], 16) for symbol in symbols if symbol[-2] == "R")
    assert done.weight_bytes == pytest.approx(constants, rel=0.02)
    frames = dict(re.findall(r":(\w+)\t(\d+)", (tmp_path / "policy.su").read_text()))
    stack = int(frames["policy_act"]) + int(frames["policy_network"])
    assert done.working_bytes == pytest.approx(stack, rel=0.2)
    assert done.state_bytes == 4 * (6 + 1)


@pytest.mark.slow
def test_the_self_test_fails_in_a_build_that_computes_otherwise(done, tmp_path):
    folder = shutil.copytree(done.path, tmp_path / "policy")
    source = (folder / "policy.c").read_text()
    (folder / "policy.c").write_text(source.replace("tanhf(a)", "1.01f * tanhf(a)"))
    assert open_export(dataclasses.replace(done, path=folder)).self_test() > 0


@pytest.mark.slow
def test_the_command_replaces_an_earlier_export_but_no_edit_and_no_file_added_to_it(cli, done, tmp_path):
    folder = shutil.copytree(done.path, tmp_path / "policy")
    twinrl.save(build({"encoder": SMALL}), tmp_path / "m")
    arguments = ("export", tmp_path / "m", "--format", "c", "--action-only", "--out", folder)
    status, out, err = cli(*arguments)
    assert (status, err) == (0, "")
    assert re.search(r"weights: [\d,]+ bytes; working memory: [\d,]+ bytes of stack; state: 0 bytes", out)
    assert sorted(os.listdir(folder)) == ["policy.c", "policy.h", "policy_self_test.c"]
    assert "    float obs[4];\n" in (folder / "policy.h").read_text()

    source = (folder / "policy.c").read_text()
    (folder / "policy.c").write_text(source + "/* mine */")
    assert "--force" in cli(*arguments)[2]
    (folder / "policy.c").write_text(source)
    (folder / "main.c").write_text("int main(void) {}")
    status, _, err = cli(*arguments)
    assert (status, (folder / "main.c").exists()) == (2, True)
    assert "is not an earlier, unedited export" in err
    assert cli(*arguments, "--force")[0] == 0
    assert (folder / "main.c").exists()


@pytest.mark.parametrize("name", ["my-policy", "2fast", "policy.c", "é", "int", "a b", "x*/", "math"])
def test_a_name_that_c_cannot_use_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=re.escape(repr(name.rstrip("/")))):
        twinrl.export(build({}), tmp_path / name, "c")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["default", "class", "errno", "int64_t"])
def test_a_member_that_c_or_cpp_reserves_is_refused(name):
    with pytest.raises(ValueError, match=f"'{name}' is reserved in C or C"):
        Interface("policy", {"obs": ("float32", (4,))}, {name: ("float32", ())})


@pytest.mark.slow
def test_the_check_reads_and_writes_binary_streams_on_windows(done, tmp_path):
    """These headers stand in for those of Windows. A stream that is still in text mode ends the program."""
    (tmp_path / "io.h").write_text("")
    (tmp_path / "windows_streams.h").write_text(
        "#include <stdio.h>\n#include <stdlib.h>\n#define _WIN32\n#define _O_BINARY 1\n"
        "static int is_binary[2];\n#define _setmode(stream, mode) (is_binary[stream] = mode)\n"
        "#define fread(...) (is_binary[0] ? fread(__VA_ARGS__) : (exit(3), 0))\n"
        "#define fwrite(...) (is_binary[1] ? fwrite(__VA_ARGS__) : (exit(3), 0))\n"
    )
    flags = ["-w", "-I", tmp_path, "-include", tmp_path / "windows_streams.h"]
    inputs = {name: np.zeros((2, *shape), dtype) for name, (dtype, shape) in done.inputs.items()}
    assert open_export(done, flags)(inputs).keys() == done.outputs.keys()

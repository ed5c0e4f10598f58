"""Someone else's run runs no code until it is trusted, and no run or model holds a secret."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import twinrl
from tests.training.cases import PPO, SMALL

CONFIG = {"model": {"encoder": SMALL}, "algorithm": PPO, "steps": 32, "evaluation": False}
KEY, PASSWORD = "sk-8d1f0c77aa", "hunter2hunter2"
BATTERY = "import gymnasium\n\ndef make():\n    return gymnasium.make('CartPole-v1')\n"
given_options = []


def remote(fails=False, **options):
    given_options.append(options)
    if fails:
        raise ConnectionError(f"cannot reach the server with {options}")
    return gym.make("CartPole-v1")


gym.register("Remote-v0", remote)


@pytest.fixture(autouse=True)
def become_another_user(tmp_path_factory, monkeypatch):
    def become():
        for name in ("XDG_CONFIG_HOME", "APPDATA", "HOME"):
            monkeypatch.setenv(name, str(tmp_path_factory.mktemp("home")))

    become()
    return become


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    twinrl.train(CONFIG | {"env": "CartPole-v1"}, "torch", run := tmp_path_factory.mktemp("plain") / "run")
    return run


def edit(run, change):
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(change(config)))


def all_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def forget_modules(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if str(tmp_path) not in entry])
    for name in ("battery", "planted"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("named", "step"),
    [
        ({"env": {"factory": "os:mkdir", "options": {"path": "ran"}}}, "call os:mkdir"),
        ({"Env": {"Factory": "planted.py:make"}}, "call planted.py:make"),
        ({"env": {"factory": "planted.py:<lambda>"}}, "call planted.py:<lambda>"),
        ({"env": "planted:CartPole-v1"}, "import planted"),
        ({"env": "CartPole-v1", "IMPORTS": "planted"}, "import planted"),
        ({"env": {"id": "CartPole-v1", "wrappers": ["planted.Wrapper"]}}, "call planted.Wrapper"),
        (
            {"env": {"id": "CartPole-v1", "wrappers": [{"type": "TransformReward", "func": "planted:f"}]}},
            "call planted:f",
        ),
        (
            {"env": {"id": "CartPole-v1", "wrappers": [{"type": "RecordVideo", "video_folder": "ran"}]}},
            "call RecordVideo",
        ),
        ({"env": {"id": "Remote-v0", "options": {"url": "${HOME}"}}}, "read the environment variable HOME"),
    ],
)
def test_someone_elses_run_lists_what_it_would_run(cli, plain_run, tmp_path, monkeypatch, named, step):
    monkeypatch.chdir(tmp_path)
    forget_modules(monkeypatch, tmp_path)
    Path("planted.py").write_text("import os\nos.mkdir('ran')")
    run = shutil.copytree(plain_run, tmp_path / "seeds" / "seed-0")
    edit(run, lambda config: {key: x for key, x in config.items() if key not in ("env", "imports")} | named)
    for arguments in ([run], [run.parent, "--seeds", "1"]):
        status, _, error = cli("train", "--resume", *arguments)
        assert not Path("ran").exists()
        assert (status, step in error, "--trust" in error) == (2, True, True)
    with pytest.raises(twinrl.TwinRLError):
        twinrl.train(CONFIG | {"env": "CartPole-v1"}, resume=run, steps=16)
    assert not Path("ran").exists()


def test_a_run_that_names_no_code_needs_no_trust(plain_run, tmp_path):
    twinrl.train(resume=shutil.copytree(plain_run, tmp_path / "run"), steps=64)


def test_ones_own_run_needs_no_flag_and_anothers_needs_it_once(cli, tmp_path, become_another_user):
    twinrl.train(CONFIG | {"env": {"factory": f"{__name__}:remote"}}, "torch", tmp_path)
    edit(tmp_path, lambda config: config | {"steps": 64})
    assert cli("train", "--resume", tmp_path)[0] == 0
    become_another_user()
    assert "--trust" in cli("train", "--resume", tmp_path)[2]
    assert cli("train", "--resume", tmp_path, "--trust")[0] == 0
    assert cli("train", "--resume", tmp_path)[0] == 0
    edit(tmp_path, lambda config: config | {"env": config["env"] | {"options": {"url": "elsewhere"}}})
    assert "--trust" in cli("train", "--resume", tmp_path)[2]


def test_a_run_from_a_log_is_trusted_alike_and_finds_its_moved_log(cli, tmp_path, become_another_user):
    (project := tmp_path / "project").mkdir()
    (project / "log.csv").write_text("x,action,reward\n1,a,1\n2,b,0\n")
    config = {"steps": 1, "model": {"encoder": SMALL}, "imports": ["colorsys"]}
    twinrl.offline.train(project / "log.csv", config, "torch", project / "run")
    run = project.rename(tmp_path / "moved") / "run"
    twinrl.offline.train(resume=run)
    become_another_user()
    for command in (["train"], ["offline", "train"]):
        assert "import colorsys" in cli(*command, "--resume", run)[2]
    twinrl.offline.train(resume=run, trust=True)


@pytest.mark.parametrize("run_folder", ["run", "runs/a"])
def test_a_run_that_moved_with_its_module_works(cli, tmp_path, monkeypatch, run_folder):
    (project := tmp_path / "project").mkdir()
    (project / "battery.py").write_text(BATTERY)
    forget_modules(monkeypatch, tmp_path)
    twinrl.train(CONFIG | {"env": {"factory": f"{project}/battery.py:make"}}, "torch", project / run_folder)
    moved = shutil.copytree(project, tmp_path / "moved")
    run = moved / run_folder
    evaluate = ("evaluate", run, "--env", run / "config.json", "--episodes", 1, "--backend", "numpy")

    forget_modules(monkeypatch, tmp_path)
    assert cli(*evaluate, "--import", moved / "battery.py")[0] == 0
    shutil.rmtree(project)
    for flags in (["--import", moved / "battery.py"], []):
        forget_modules(monkeypatch, tmp_path)
        assert cli(*evaluate, *flags)[0] == 0

    forget_modules(monkeypatch, tmp_path)
    (moved / "battery.py").write_text(BATTERY + "# Someone has changed it on the way.")
    assert f"import {moved / 'battery.py'}" in cli("train", "--resume", run)[2]
    (moved / "battery.py").write_text(BATTERY)
    assert cli("train", "--resume", run)[0] == 0


@pytest.mark.slow
def test_no_secret_is_written_and_the_run_still_resumes(tmp_path, monkeypatch):
    options = {
        "api_key": KEY,
        "url": f"postgres://ann:{PASSWORD}@db.example/prices?token={KEY}&day=3",
        "headers": {"Authorization": f"Bearer {KEY}"},
        "pad_token": "<pad>",
        "sort_key": "price",
    }
    config = CONFIG | {"env": {"id": "Remote-v0", "options": options}}
    model = twinrl.train(config, "torch", run := tmp_path / "run")
    twinrl.save(model, tmp_path / "model")
    twinrl.export(model, tmp_path / "policy.pt2", "torch")
    written = all_bytes(tmp_path)
    assert (KEY.encode() in written, PASSWORD.encode() in written) == (False, False)
    assert json.loads((run / "config.json").read_text())["env"]["options"] == options | {
        "api_key": "${TWINRL_API_KEY}",
        "url": "postgres://ann:${TWINRL_URL_PASSWORD}@db.example/prices?token=${TWINRL_URL_TOKEN}&day=3",
        "headers": {"Authorization": "${TWINRL_HEADERS_AUTHORIZATION}"},
    }

    given_options.clear()
    twinrl.evaluate(model, episodes=1)
    twinrl.train(config, resume=run, steps=64)
    assert given_options and all(each == options for each in given_options)
    # Another process has only the variables to go by.
    code = f"import twinrl, {__name__}; twinrl.evaluate(twinrl.load({str(run)!r}, 'numpy'))"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[3]
    )
    assert "variable TWINRL_API_KEY, which is not set" in done.stderr
    for name in ("API_KEY", "URL_PASSWORD", "URL_TOKEN", "HEADERS_AUTHORIZATION"):
        monkeypatch.setenv(f"TWINRL_{name}", "renewed")
    twinrl.train(resume=run, steps=96)
    assert given_options[-1]["url"] == "postgres://ann:renewed@db.example/prices?token=renewed&day=3"
    assert KEY.encode() not in all_bytes(tmp_path)


def test_a_variable_is_read_only_for_the_user_who_named_it(cli, tmp_path, monkeypatch, become_another_user):
    monkeypatch.setenv("SHOP", KEY)
    options = {"shop": "id-${SHOP}", "template": "$${SHOP}"}
    twinrl.train(CONFIG | {"env": {"id": "Remote-v0", "options": options}}, "torch", tmp_path)
    assert given_options[-1] == {"shop": f"id-{KEY}", "template": "${SHOP}"}
    assert KEY.encode() not in all_bytes(tmp_path)
    evaluate = ("evaluate", tmp_path, "--episodes", 1, "--backend", "numpy")
    assert cli(*evaluate)[0] == 0

    become_another_user()
    given_options.clear()
    assert "variable SHOP" in cli(*evaluate)[2]
    assert not given_options
    assert cli(*evaluate, "--env", tmp_path / "config.json")[0] == 0
    monkeypatch.delenv("SHOP")
    assert "SHOP, which is not set" in cli(*evaluate, "--env", tmp_path / "config.json")[2]


def test_the_values_of_a_run_of_format_1_stay_literal(cli, plain_run, tmp_path):
    run = shutil.copytree(plain_run, tmp_path / "run", ignore=shutil.ignore_patterns("model", "checkpoint"))
    info = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(info | {"format_version": 1}))
    options = {"template": "${HOME}", "api_key": KEY}
    edit(
        run,
        lambda config: config | {"env": {"id": "Remote-v0", "options": options}, "model": CONFIG["model"]},
    )
    edit(run, lambda config: config | {"algorithm": PPO})
    given_options.clear()
    assert cli("evaluate", plain_run, "--env", run / "config.json", "--episodes", 1)[0] == 0
    for steps in (64, 96):
        twinrl.train(resume=run, steps=steps)
    assert all(each == options for each in given_options)
    assert KEY.encode() not in all_bytes(run)


@pytest.mark.parametrize(
    "env",
    [
        {
            "id": "Remote-v0",
            "options": {"fails": True, "api_key": KEY + "a", "url": f"ftp://ann:{PASSWORD}@x"},
        },
        {"id": "Remote-v0", "options": [{"api_key": KEY + "b"}]},
    ],
)
def test_an_error_shows_no_secret(env):
    with pytest.raises(twinrl.TwinRLError, match=r"\*\*\*") as caught:
        twinrl.train(CONFIG | {"env": env}, "torch")
    assert (KEY in str(caught.value), PASSWORD in str(caught.value)) == (False, False)


def test_a_secret_among_a_pieces_options_is_refused(tmp_path, own_registries):
    class Hub(twinrl.Layer):
        api_key: str

        def build(self, scope, shape):
            return lambda call, x: x, shape

    twinrl.register_layer("hub", Hub)
    spec = {"encoder": {"type": "stack", "layers": [{"type": "hub", "api_key": KEY}]}}
    with pytest.raises(twinrl.TwinRLError, match=r"model\.encoder\.layers\.0\.api_key: is a secret"):
        twinrl.train(CONFIG | {"env": "CartPole-v1", "model": spec}, "torch", tmp_path / "run")
    with pytest.raises(twinrl.TwinRLError, match="is a secret"):
        twinrl.save(twinrl.build(spec, gym.spaces.Box(0, 1), gym.spaces.Discrete(2), "numpy"), tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_the_calls_in_someone_elses_checkpoint_are_listed_and_need_trust(cli, tmp_path, become_another_user):
    twinrl.train(
        CONFIG | {"env": "CartPole-v1"},
        "torch",
        tmp_path,
        callback=lambda report: bool(report.call("set_wrapper_attr", "length", 2)),
    )
    assert cli("train", "--resume", tmp_path, "--steps", 64)[0] == 0

    become_another_user()
    status, _, errors = cli("train", "--resume", tmp_path, "--steps", 96)
    assert status != 0
    assert "method 'set_wrapper_attr' (1 in all, the first with [\"length\", 2]" in errors
    with pytest.raises(twinrl.TwinRLError, match="--trust"):
        twinrl.train(CONFIG | {"env": "CartPole-v1"}, resume=tmp_path, steps=96)
    twinrl.train(resume=tmp_path, trust=True)
    twinrl.train(resume=tmp_path, steps=96)


def test_secrets_in_less_usual_places_are_not_written_and_plain_words_are(tmp_path):
    long_key = "sk-4f9a0c27b1d84e66a3c5"
    secret = {
        "openai_key": long_key,
        "api_key_2": KEY,
        "db_pass": PASSWORD,
        "login": {"pwd": PASSWORD, "password_db": PASSWORD, "secret_key_base": PASSWORD},
        "command": ["simulator", "--password", PASSWORD],
        "dsn": f"ann:{PASSWORD}@tcp(db.example:3306)/prices",
        "repository": f"https://{long_key}@git.example/prices",
        "url": f"postgres://ann:{PASSWORD}/#1@db.example/prices",
        "headers": [["Authorization", f"Bearer {KEY}"]],
    }
    plain = {"token": "BTC", "auth": "none", "key": "closing_price_2020_to_2024", "pwd": "/tmp"}
    twinrl.train(CONFIG | {"env": {"id": "Remote-v0", "options": secret | plain}}, "torch", tmp_path)
    assert given_options[-1] == secret | plain
    assert not [each for each in (long_key, KEY, PASSWORD) if each.encode() in all_bytes(tmp_path)]
    assert json.loads((tmp_path / "config.json").read_text())["env"]["options"].items() >= plain.items()

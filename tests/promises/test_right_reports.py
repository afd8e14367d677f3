"""Reports and sweeps never average what is not the same. These use commands and documented files."""

import json
import os
import shutil
from pathlib import Path

import pytest
from copies import edited
from helpers import SCRIPTS, SMALL, environment, python, summary, train, words
from studies import drawn, table, write_run

from cleanrl_utils import benchmark, config
from cleanrl_utils.errors import UsageError

GAME = """
import os, pathlib
import gymnasium as gym, numpy as np
REWARD = 1
class Game(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}
    def step(self, action):
        exec(os.environ.get("IN_STEP", ""))
        return np.zeros(1, "f"), REWARD, True, False, {}
gym.register("Game-v0", entry_point=Game)
"""


def scores(monkeypatch, *flags, column="training"):
    """Each experiment's scores."""
    drawn(monkeypatch, *flags)
    found = {}
    for row in table("scores.csv"):
        found.setdefault(row["experiment"], []).append(row[column] if column == "run_dir" else float(row[column]))
    return found


def amend(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


@pytest.mark.parametrize("seed", [1, 2])
def test_b1_different_code_is_a_different_experiment_until_it_is_named(seed, monkeypatch):
    write_run("a", 192.5, code=("ppo.py", "loss = 1"))
    write_run("b", 191.5, code=("ppo.py", '"""Reworded."""\nloss = (1)  # the same'), seed=3)
    write_run("c", 9.5, code=("ppo.py", "loss = -1"), seed=seed)
    found = scores(monkeypatch)
    assert list(found.values()) == [[192.5, 191.5], [9.5]] and all(" code=#" in label for label in found)
    assert "192.00" in (latex := Path("reports/tables.tex").read_text()) and "9.50" in latex
    if seed == 1:
        assert scores(monkeypatch, "--name", "runs", "All") == {"All": [9.5, 191.5]}
        assert "only the latest counts (1 left out)" in Path("reports/tables.tex").read_text()
    else:
        for names in (["--name", "runs", "All"], [word for label in found for word in ("--name", label, "All")]):
            assert scores(monkeypatch, *names) == {"All": [192.5, 9.5, 191.5]}
            latex = Path("reports/tables.tex").read_text()
            assert latex.count("the runs of All differ in code") == latex.count("caption") > 1


def test_b1_so_are_bf16_and_another_release_of_the_emulator(monkeypatch):
    runs = [("fp32", "0.12", "1.2.5"), ("tf32", "0.13", "1.2.5"), ("bf16", "0.12", "1.2.5"), ("fp32", "0.12", "1.2.7")]
    for seed, (precision, ale, envpool) in enumerate(runs):
        facts = dict(device=f"cuda, {precision}", versions={"ale-py": ale, "envpool": envpool})
        amend(write_run(str(seed), seed, seed=seed) / "config.json", **facts)
    assert scores(monkeypatch) == {
        "ppo_procgen bf16=False envpool=1.2.5": [0, 1],  # Procgen does not use ALE
        "ppo_procgen bf16=True envpool=1.2.5": [2],
        "ppo_procgen bf16=False envpool=1.2.7": [3],
    }


def test_b1_an_environment_s_module_counts_only_among_its_own_runs(monkeypatch):
    def write(name, score, env_id, module=None, **flags):
        run = write_run(name, score, "ppo_gym", code=("ppo.py", "a = 1"), env_id=env_id, **flags)
        if module:
            (run / "shop.py").write_text(module)

    write("a", 1, "CartPole-v1"), write("b", 21, "shop:Shop-v0", "PRICE = 1")
    assert scores(monkeypatch) == {"ppo": [1, 21]}
    write("c", 2140, "shop:Shop-v0", "PRICE = 100", exp_name="rival")
    assert scores(monkeypatch) == {"ppo": [1, 21], "rival": [2140]}
    assert "shop:Shop-v0 code" in Path("reports/tables.tex").read_text()
    shutil.rmtree("runs/c"), write("c", 2140, "shop:Shop-v0", "PRICE = 100", seed=2)
    assert sorted(scores(monkeypatch).values()) == [[1], [21], [2140]]


def test_b1_a_run_that_changed_on_the_way_is_apart_from_those_that_did_not(monkeypatch):
    def finish(seed, first=None, edits=(), **flags):
        if first is not None:
            edited("ppo_gym", *edits).run(f"runs/{seed}", seed=seed, **first)
        edited("ppo_gym").run(f"runs/{seed}", seed=seed, total_timesteps=128, **flags)

    sign = [('"loss": policy_loss', '"loss": -policy_loss')]
    finish(1)
    finish(2, dict(total_timesteps=128), save_model=True, precision="bf16")  # which trains no step in bf16
    finish(3, dict(total_timesteps=64))
    finish(4, dict(total_timesteps=64, precision="bf16"))
    finish(5, dict(total_timesteps=64), sign)
    found = scores(monkeypatch, column="seed")
    assert list(found.values()) == [[1, 2], [3], [4], [5]]
    assert ["extended_from=64" in label for label in found] == [False, True, True, True]
    assert "bf16=True+False" in list(found)[2] and "+#" in list(found)[3]


def test_b1_runs_that_began_from_unlike_models_are_apart(monkeypatch):
    flipped = edited("ppo_gym", ('"loss": policy_loss', '"loss": -policy_loss'))
    for seed, steps in ((1, 32), (2, 32), (3, 64), (4, 32)):
        flags = dict(seed=seed, total_timesteps=steps, save_model=True)
        first = flipped.run("first/4", **flags) if seed == 4 else train("ppo_gym", f"first/{seed}", **flags)
        second = train("ppo_gym", f"second/{seed}", seed=seed, load_model=str(first))
        train("ppo_gym", f"runs/{seed}", seed=seed, load_model=str(second))
    assert list(scores(monkeypatch, column="seed").values()) == [[1, 2], [3], [4]]


@pytest.mark.parametrize("place", [".", "lib"])
def test_b1_an_edited_environment_counts_wherever_it_is_and_if_it_only_evaluated(place, monkeypatch):
    Path(place).mkdir(exist_ok=True)
    variables = {"PYTHONPATH": f"{environment()['PYTHONPATH']}:{Path(place).resolve()}", "PYTHONDONTWRITEBYTECODE": "1"}
    for seed, reward, save_model in ((1, 1, True), (2, 1, False), (2, 100, True)):
        Path(place, "moving.py").write_text(GAME.replace("REWARD = 1", f"REWARD = {reward}"))
        flags = dict(env_id="moving:Game-v0", seed=seed, save_model=save_model, run_dir=f"runs/{seed}")
        python(*words("ppo_gym", **flags), **variables)
    assert list(scores(monkeypatch, column="evaluation").values()) == [[1], [100]]


def test_b2_the_later_of_two_runs_with_one_seed_is_known_from_the_runs(monkeypatch):
    for name in ("m", "z", "b"):
        train("ppo_gym", f"runs/{name}")
    for times in ((1, 2, 3), (3, 2, 1), (1, 3, 2)):
        for name, time in zip("bmz", times, strict=True):
            for path in Path("runs", name).iterdir():
                os.utime(path, (time, time))
        assert scores(monkeypatch, column="run_dir") == {"ppo": ["runs/b"]}


@pytest.mark.parametrize("is_resumed", [False, True])
def test_b3_a_run_that_has_lost_episodes_is_named_and_left_out(is_resumed, monkeypatch):
    train("ppo_gym", "runs/whole", total_timesteps=256)
    path = train("ppo_gym", "runs/cut", seed=2, total_timesteps=128 if is_resumed else 256) / "episodes.csv"
    header, _, *rows = path.read_text().splitlines(keepends=True)
    path.write_text("".join([header, *rows]))
    train("ppo_gym", "runs/cut", seed=2, total_timesteps=256)
    assert list(scores(monkeypatch, column="run_dir").values()) == [["runs/whole"]]
    assert "runs/cut/episodes.csv has" in Path("reports/report.md").read_text()


@pytest.mark.parametrize(
    ("rows", "high"),
    [
        ("MyEnv-v0;0;1.250", None),
        ("MyEnv-v0;0;1,250", None),
        ("MyEnv-v0\t0\t1.250", None),
        ('MyEnv-v0,0,"1,250"', None),
        ("MyEnv-v0,0,1.250", 1.25),
        ("MyEnv-v0;0;1.25", 1.25),
        ("MyEnv-v0;0;1.250\nOther-v0;0.5;2", 1.25),
        ("MyEnv-v0;0;1.250\nOther-v0;0,5;2", 1250),
        ("MyEnv-v0;0;1.250,0", 1250),
    ],
)
def test_b4_a_reference_score_is_read_only_if_the_file_settles_it(rows, high, monkeypatch):
    write_run("a", 5, "ppo_gym", env_id="MyEnv-v0")
    Path("ours.csv").write_text(rows[8].join(["game", "low", "high"]) + f"\n{rows}\n")
    if high:
        assert scores(monkeypatch, "--reference-scores", "ours.csv", column="normalized") == {"ppo": [5 / high]}
    else:
        with pytest.raises(UsageError, match=r"line 2.*could be the decimal mark"):
            drawn(monkeypatch, "--reference-scores", "ours.csv")


@pytest.mark.usefixtures("relayed")
def test_b5_a_sweep_freezes_the_environment_s_module(monkeypatch):
    def sweep(seeds, *flags):
        command = config.command_line(["python", SCRIPTS["ppo_gym"].__file__], SMALL["ppo_gym"])
        runs = ["--env-ids", "frozen:Game-v0", "--num-seeds", str(seeds), "--command", command, "--out", "runs"]
        benchmark.sweep([*runs, "--no-check", "--workers", "1", *flags])
        return [summary(path.parent)["training_return"] for path in sorted(Path("runs").glob("*/summary.json"))]

    Path("frozen.py").write_text(GAME)
    Path("edited.txt").write_text(GAME.replace("REWARD = 1", "REWARD = 100"))
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("IN_STEP", "pathlib.Path('frozen.py').write_text(open('edited.txt').read())")
    assert sweep(2) == [1, 1]
    for seeds in (2, 3):
        with pytest.raises(UsageError, match=r"(?s)frozen\.py changed.*--code kept"):
            sweep(seeds)
    assert sweep(2, "--code", "kept") == [1, 1] and sweep(3, "--code", "new") == [1, 1, 100]
    assert list(scores(monkeypatch).values()) == [[1, 1], [100]]

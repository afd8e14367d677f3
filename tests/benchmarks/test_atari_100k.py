"""`make atari-100k`, the published agents beside it, and the record of our scores."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, environment, summary
from studies import drawn, lines, table, write_run

import rainbow_atari
from benchmarks import atari_100k, scripts
from cleanrl_utils import cli, scores
from cleanrl_utils.errors import UsageError
from cleanrl_utils.scores import SUITES

DER = vars(cli.parse(rainbow_atari.Args, scripts.recipes()["der"][1:]))


def make(*words):
    ready = ["-o", "ready", "READY=ready", f"BIN={Path(sys.executable).parent}"]
    command = ["make", "-C", ROOT, *ready, "atari-100k", *words]
    return subprocess.run(command, env=environment(MAKEFLAGS=""), capture_output=True, text=True, check=True).stdout


@pytest.mark.usefixtures("relayed")
def test_make_trains_evaluates_and_reports():
    brief = "--no-cuda --total-timesteps 200 --learning-starts 192 --eval-episodes 2 --max-episode-frames 200"
    words = ["GAMES=Alien", "SEEDS=5", f"OUT={Path('my study').resolve()}", f"FLAGS={brief}"]
    assert "1 runs, 0 already finished" in make(*words)
    result = summary("my study/AlienNoFrameskip-v4__seed5")
    assert (result["gradient_steps"], result["evaluation"]["lengths"]) == (8, [42, 42])
    assert (
        "would match Atari-100k's runs with --max-episode-frames 108000"
        in Path("my study/report/report.md").read_text()
    )
    assert "--env-ids atari-100k --seeds 1 --workers 2" in make("-n")


def test_the_manual_gives_the_makefile_s_recipe():
    page = (ROOT / "docs" / "rainbow.md").read_text().replace("\\\n", "")
    (words,) = re.findall(r"^python rainbow_atari.py (.*--exp-name der .*)", page, re.MULTILINE)
    assert vars(cli.parse(rainbow_atari.Args, shlex.split(words))) == DER


def test_published_agents_have_their_published_aggregates(monkeypatch):
    for env_id in SUITES["atari-100k"]:
        low, high = scores.ATARI[atari_100k.atari_game(env_id).rom]
        write_run(env_id, 0, "rainbow", {"mean_return": (3 * low + high) / 4}, **DER | {"env_id": env_id})
    sheets = drawn(monkeypatch, "--baselines", "--score", "evaluation")
    rows = [line.strip("| ").split(" | ") for line in Path("reports/report.md").read_text().splitlines()]
    header = next(row for row in rows if "SPR (published)" in row)
    found = {row[0].split()[0]: dict(zip(header, row, strict=True)) for row in rows if "26 games" in row[0]}
    published = {"der": ("0.250",) * 3, "DER (published)": ("0.183", "0.189", "0.350")}
    published |= {header[2]: ("0.142", "0.161", "0.285"), "DrQ(eps) (published)": ("0.280", "0.313", "0.465")}
    assert found["IQM"]["BBF (published)"] == "0.940"
    for name, values in published.items():
        assert tuple(found[kind][name] for kind in ("IQM", "Median", "Mean")) == values
    assert {row["split"] for row in table("baselines.csv")} == {"evaluation"} and len(header) == 10
    assert len(lines(sheets["curves_by_step"])) == 1  # evaluations are not drawn among training returns


@pytest.mark.parametrize(
    ("flags", "evaluation", "advice"),
    [
        ({"eval_epsilon": 0.05}, {"mean_return": 1}, "Atari-100k's runs with --eval-epsilon 0.001"),
        ({"fire_reset": True}, None, "Atari-100k's runs with --no-fire-reset --save-model"),
        ({"total_timesteps": 50_000}, {"mean_return": 1}, "Atari-100k's runs with --total-timesteps 100000"),
        ({"env_id": "ALE/Pong-v5"}, {"mean_return": 1}, "Dopamine's runs with --no-episodic-life"),
    ],
)
def test_another_protocol_is_told_what_would_match(flags, evaluation, advice, monkeypatch, capsys):
    write_run("a", 1, "rainbow", evaluation, **DER | flags)
    drawn(monkeypatch, "--baselines")
    assert advice in capsys.readouterr().out and not Path("reports/baselines.csv").exists()


def test_a_game_outside_the_suite_costs_only_its_own_row(monkeypatch, capsys):
    for game, episodes in (("Asteroids", 100), ("Hero", 10)):
        write_run(game, 1, "rainbow", {"mean_return": 1}, **DER | {"env_id": game, "eval_episodes": episodes})
    drawn(monkeypatch, "--baselines")
    assert {row["game"] for row in table("baselines.csv")} == {"hero"}
    assert "no figures for asteroids" in capsys.readouterr().out
    assert "evaluation of 10 or 100 episodes" in Path("reports/report.md").read_text()


def test_the_record_keeps_a_game_s_first_score_and_refuses_another_recipe(capsys):
    def finish(name, score, **flags):
        path = (
            write_run(name, 0, "rainbow", {"mean_return": score}, code=("rainbow_atari.py", None), **DER | flags)
            / "config.json"
        )
        path.write_text(json.dumps(json.loads(path.read_text()) | {"git_commit": "0123456789"}))
        atari_100k.record(Path("runs"), Path("scores.csv"))

    finish("b", -0.5, env_id="BoxingNoFrameskip-v4")  # a minus sign must survive the file's being written again
    finish("a", 9, env_id="Boxing")
    said = capsys.readouterr().err.splitlines()
    assert said[:2] == ["Boxing, seed 1: -0.5 added", "Boxing, seed 1: 9 not added; the record already has -0.5"]
    with pytest.raises(UsageError, match="no finished run in misspelt"):
        atari_100k.record(Path("misspelt"), Path("scores.csv"))
    with pytest.raises(UsageError, match="--n-step"):
        finish("c", 1, n_step=3)
    assert Path("scores.csv").read_bytes() == b"recipe,game,seed,score,minutes,commit\nder,Boxing,1,-0.5,0.2,0123456\n"


def test_the_manual_follows_from_the_record():
    rows = atari_100k.read(atari_100k.RESULTS)
    assert atari_100k.games_table(atari_100k.agents(rows)) in (ROOT / "docs" / "atari-100k.md").read_text()
    atari_100k.draw(atari_100k.agents(rows), Path("figure.png"))
    assert Path("figure.png").read_bytes().startswith(b"\x89PNG")

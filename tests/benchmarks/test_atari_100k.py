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

import bbf_atari
import rainbow_atari
from benchmarks import arithmetic, atari_100k, scripts
from cleanrl_utils import cli, scores
from cleanrl_utils.errors import UsageError
from cleanrl_utils.scores import SUITES
from cleanrl_utils.storage import layout

DER = vars(cli.parse(rainbow_atari.Args, scripts.recipes()["der"][1:]))
LAPTOP = vars(cli.parse(bbf_atari.Args, scripts.recipes()["bbf-laptop"][1:]))


def make(*words):
    ready = ["-o", "ready", "READY=ready", f"BIN={Path(sys.executable).parent}"]
    command = ["make", "-C", ROOT, *ready, "atari-100k", *words]
    return subprocess.run(command, env=environment(MAKEFLAGS=""), capture_output=True, text=True, check=True).stdout


@pytest.mark.usefixtures("relayed")
def test_make_trains_evaluates_and_reports():
    brief = "--no-cuda --total-timesteps 200 --learning-starts 192 --eval-episodes 2 --max-episode-frames 200"
    words = ["GAMES=Alien", "SEEDS=5", f"OUT={Path('my study').resolve()}", f"FLAGS={brief}"]
    assert "already finished: 0 of 1." in make(*words)
    result = summary("my study/AlienNoFrameskip-v4__seed5")
    assert (result["gradient_steps"], result["evaluation"]["lengths"]) == (8, [42, 42])
    assert (
        "would match Atari-100k's runs with --max-episode-frames 108000"
        in Path("my study/report/report.md").read_text()
    )
    assert layout.read_config(Path("my study/AlienNoFrameskip-v4__seed5"))["args"]["hidden_size"] == 256
    assert '--env-ids atari-100k --seeds 1 --workers 2 --out "runs/atari-100k-bbf-laptop"' in make("-n")
    assert "python rainbow_atari.py --exp-name der " in make("-n", "RECIPE=der")
    with pytest.raises(subprocess.CalledProcessError):
        make("-n", "RECIPE=dqn")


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


def test_the_record_keeps_a_game_s_first_score_and_refuses_another_recipe_or_commit(capsys):
    def finish(name, score, recipe=DER, commit="0123456789", **flags):
        algorithm = "rainbow" if recipe is DER else "bbf"
        run = write_run(
            name, 0, algorithm, {"mean_return": score}, code=(f"{algorithm}_atari.py", None), **recipe | flags
        )
        saved = json.loads((run / "config.json").read_text()) | {"git_commit": commit, "device": "cpu (threads: 1)"}
        (run / "config.json").write_text(json.dumps(saved))
        atari_100k.record(run.parent, Path("scores.csv"))

    finish("one/b", -0.5, env_id="BoxingNoFrameskip-v4")  # a minus sign must survive the file's being written again
    finish("one/a", 9, env_id="Boxing")
    said = capsys.readouterr().err.splitlines()
    assert said[:2] == ["Boxing, seed 1: -0.5 added", "Boxing, seed 1: 9 not added; the record already has -0.5"]
    finish("two/a", 7, LAPTOP, "abcdef012", env_id="Boxing")
    with pytest.raises(UsageError, match="no finished run in misspelt"):
        atari_100k.record(Path("misspelt"), Path("scores.csv"))
    with pytest.raises(UsageError, match="--n-step"):
        finish("three/a", 1, n_step=3)
    with pytest.raises(UsageError, match="bbf-laptop is from abcdef0; train from that commit"):
        finish("four/a", 1, LAPTOP, env_id="Pong")
    assert Path("scores.csv").read_bytes() == (
        b"recipe,game,seed,score,minutes,device,commit\n"
        b"bbf-laptop,Boxing,1,7.0,0.2,cpu,abcdef0\nder,Boxing,1,-0.5,0.2,cpu,0123456\n"
    )


def test_only_a_whole_suite_has_aggregates_and_a_place_in_the_figure():
    """The tuning games score 3, and the others 0, 0.01, ... 0.2."""
    shares = iter(range(21))
    rows = []
    for game in atari_100k.GAMES:
        low, high = scores.ATARI[atari_100k.atari_game(game).rom]
        share = 3 if game in atari_100k.TUNING_GAMES else next(shares) / 100
        rows.append({"recipe": "bbf-laptop", "game": game, "score": low + share * (high - low)})
    assert "Our" not in atari_100k.aggregates_table(atari_100k.agents(rows[1:]))
    found = atari_100k.agents(rows)
    assert "| Our laptop BBF | 1 | 0.125 | 0.100 | 0.125 | 0.658 |  |" in atari_100k.aggregates_table(found)
    atari_100k.draw(found, dict.fromkeys(atari_100k.SIZES, 1), Path("figure.png"))
    assert Path("figure.png").read_bytes().startswith(b"\x89PNG")


def test_one_seed_s_range_is_that_of_one_run_from_each_game():
    """With runs at 0 and 1, the middle 14 of 26 games hold from 3 to 11 ones in nine draws of ten."""
    agent = {game: scores.ATARI[atari_100k.atari_game(game).rom] for game in atari_100k.GAMES}
    assert atari_100k.one_seed_range(agent) == pytest.approx([3 / 14, 11 / 14])


def test_a_step_s_arithmetic_is_that_of_its_layers():
    first = 20 * 20 * 32 * 8 * 8 * 4  # the multiply-adds of a layer whose input needs no gradient
    forward = first + 9 * 9 * 64 * 4 * 4 * 32 + 7 * 7 * 64 * 3 * 3 * 64 + 3136 * 256 + 256 * 51 * (4 + 1)
    update = 16 * (3 * forward + 2 * forward - first)
    assert arithmetic.per_step(atari_100k.SIZES[atari_100k.LAPTOP]) == 2 * (forward + update)


def test_the_manual_follows_from_the_record():
    found, page = atari_100k.agents(atari_100k.read(atari_100k.RESULTS)), ROOT / "docs" / "atari-100k.md"
    assert atari_100k.games_table(found) in page.read_text() and atari_100k.aggregates_table(found) in page.read_text()

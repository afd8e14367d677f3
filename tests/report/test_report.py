"""The report's statistics against values worked by hand."""

from pathlib import Path

import numpy as np
import pytest
from studies import drawn, notes, table, write_run

from cleanrl_utils.errors import UsageError
from cleanrl_utils.report.__main__ import main as report
from cleanrl_utils.scores import stats


def test_aggregates_by_hand():
    games = [[0, 1, 2], [3, 4, 20], [5, 6]]
    assert stats.mean(games) == pytest.approx((1 + 9 + 5.5) / 3)
    assert stats.median(games) == 5.5
    assert stats.iqm(games) == (2 + 3 + 4 + 5) / 4


def test_intervals_redraw_seeds_within_games():
    assert stats.interval([[1, 1], [5, 5]], stats.mean) == (3, 3)  # mixing the games would widen it
    assert stats.interval([[0, 2], [10, 10]], stats.mean) == (5, 6)  # each end has a chance of a quarter
    assert stats.interval([[1], [2, 3]], stats.mean) is None
    sample = np.random.default_rng(0).normal(size=400)
    expected = sample.mean() + np.array([-1.96, 1.96]) * sample.std() / 20
    np.testing.assert_allclose(stats.interval([sample], stats.mean), expected, atol=0.01)


def test_report_by_hand():
    evaluation = {"mean_return": 9, "held_out": {"mean_return": 6.5}}
    for game, returns in {"coinrun": (5, 10), "maze": (6, 7), "jumper": (10, 19)}.items():  # 0, 1; 0.2, 0.4; 1, 2
        for seed, score in enumerate(returns):
            write_run(f"{game}{seed}", score, env_id=game, seed=seed, num_levels=200, evaluation=evaluation)
    write_run("wide", 7.5, env_id="coinrun", num_levels=200, model_scale=2)
    write_run("pong", 14.6, "dqn", env_id="Pong", exp_name="=$x^|_<b>$")
    report(["runs", "runs/pong", "--out", "reports"])

    found = {(row["experiment"], row["aggregate"]): row for row in table("aggregates.csv")}
    values = [float(found["ppo_procgen model_scale=1", kind]["value"]) for kind in ("Mean", "Median", "IQM")]
    assert values == pytest.approx([(0.5 + 0.3 + 1.5) / 3, 0.5, (0.2 + 0.4 + 1 + 1) / 4])
    assert float(found["ppo_procgen model_scale=2", "Mean"]["value"]) == 0.5
    assert float(found["'=$x^|_<b>$", "Mean"]["value"]) == pytest.approx(1) and len(table("scores.csv")) == 8
    text = Path("reports/report.md").read_text()
    assert "| coinrun | 7.50 ± 3.54 (n=2) |" in text and "| maze | 2.50 ± 0.00 (n=2) |" in text
    assert "<b>" not in text and "Not comparable" in text and "dqn_zoo" in text and "train-procgen" in text
    assert all(Path("reports", f"{name}.png").stat().st_size > 10_000 for name in ("curves_by_step", "aggregates"))
    assert all(b"/Type3" not in path.read_bytes() for path in Path("reports").glob("*.pdf"))
    assert b"/FontFile2" in Path("reports/profiles.pdf").read_bytes()
    latex = Path("reports/tables.tex").read_text().replace(r"\allowbreak{}", "")
    assert r"=\$x\textasciicircum{}\textbar{}\_\textless{}b\textgreater{}\$ & 1 & 1 & 1.000" in latex
    assert r"coinrun & 7.50 $\pm$ 3.54 (n=2)" in latex


def test_curves_are_binned_means(monkeypatch):
    write_run("a", 4), write_run("b", 8, seed=2)
    drawn(monkeypatch)
    for name, x, end in (("curves_by_step.csv", "step", 987.5), ("curves_by_time.csv", "seconds", 9.875)):
        first, *_, last = ([float(row[column]) for column in (x, "low", "high")] for row in table(name))
        assert first[1:] == [0, 0] and last == pytest.approx([end, 4, 8])


@pytest.mark.parametrize(
    ("algorithm", "flags", "cause"),
    [
        ("dqn", {"env_id": "ALE/Pong-v5"}, "sticky_actions"),
        ("dqn", {"total_timesteps": 2000}, "total_timesteps"),
        ("ppo", {"distribution_mode": "hard"}, "distribution_mode"),
        ("ppo", {"num_levels": 200}, "num_levels"),
        ("dqn", {"episodic_life": False}, "episodic_life"),
        ("dqn", {"noop_max": 0}, "noop_max"),
    ],
)
def test_different_protocols_are_not_pooled(algorithm, flags, cause):
    write_run("a", 1, algorithm), write_run("b", 1, algorithm, seed=2, **flags)
    with pytest.raises(UsageError, match=f"different protocols: {cause}"):
        report(["runs"])
    assert not Path("reports").exists()


def test_repeated_and_damaged_runs_are_named(monkeypatch):
    write_run("a", 1), write_run("b", 2), write_run("c", 3, seed=2)
    Path("runs/c/summary.json").write_text("{")
    drawn(monkeypatch)
    assert len(table("scores.csv")) == 1 and [line.split(":")[0] for line in notes()] == ["Unreadable", "Left out"]

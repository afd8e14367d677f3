"""What the figures show, and published results beside the user's."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from studies import drawn, legend, lines, table, write_run

from cleanrl_utils import scores
from cleanrl_utils.errors import UsageError
from cleanrl_utils.report import _baselines, _drawing, _runs, _sections, figures, study

pytestmark = pytest.mark.quick
DOPAMINE = dict(env_id="ALE/Pong-v5", episodic_life=False, fire_reset=False, noop_max=0, total_timesteps=10**7)


def matched():
    return _baselines.match(study.load([Path("runs")])[0])


def test_held_out_curves_tags_and_unfinished_runs(monkeypatch):
    flags = dict(env_id="coinrun", num_levels=200)
    for seed, final in ((1, 7), (2, 9)):
        events = [(250, {"my/tag": seed}), (500, {"eval/test_levels_return": 5 + seed, "my/tag": 2 * seed})]
        evaluation = {"mean_return": 10, "held_out": {"mean_return": final}}
        write_run(str(seed), 10, evaluation=evaluation, events=events[: 3 - seed], seed=seed, **flags)
    rows = "500,train,99,1,0\n500,test,6,1,201\n500,test,8,1,202\n"  # the first run is of an older release
    Path("runs/2/evaluations.csv").write_text("global_step,split,return,length,level\n" + rows)
    (write_run("3", episodes=[(0, 1000), (400, 1000)], seed=3, **flags) / "summary.json").unlink()

    sheets = drawn(monkeypatch, "--unfinished", "--metric", "my/tag")
    training, held_out, unfinished = lines(sheets["curves_by_step"])
    assert training[-1] == [987.5, 10] and held_out == [[500, 6.5], [1000, 8]] and unfinished[-1] == [395, 1000]
    assert legend(sheets["curves_by_step"]) == [
        "ppo_procgen",
        "Training levels",
        "Held-out levels, in evaluation",
        "Unfinished run",
    ]
    training, held_out = lines(sheets["normalized_curves"])
    assert training[-1] == [987.5, 1] and held_out == [[500, 0.3], [1000, 0.6]]
    assert lines(sheets["metric_my-tag"]) == [[[250, 1.5]]]  # only where both seeds have it
    assert [row["seed"] for row in table("scores.csv")] == ["1", "2"]
    assert {row["value"] for row in table("aggregates.csv")} == {"1.0"}


def test_a_study_with_no_finished_run_is_drawn_and_an_earlier_report_goes(monkeypatch):
    (write_run("a") / "summary.json").unlink()
    Path("reports").mkdir()
    Path("reports/report.md").write_text("# Report\n\n| Experiment |\n![Metric](metric_old.png)\n")
    for name in ("metric_old.png", "metric_mine.png", "tables.tex", "scores.csv"):
        Path("reports", name).touch()
    with pytest.raises(UsageError, match=r"tables.tex is not a report's"):
        drawn(monkeypatch)
    Path("reports/tables.tex").write_text(_sections.PREAMBLE)
    (write_run("no episodes", seed=2, env_id="maze") / "summary.json").unlink()
    Path("runs/no episodes/episodes.csv").write_text("")
    assert list(drawn(monkeypatch, "--unfinished")) == ["curves_by_step", "curves_by_time"]
    left = {"report.md", "metric_mine.png", "curves_by_step.csv", "curves_by_time.csv"}
    assert {path.name for path in Path("reports").iterdir()} == left


def test_long_names_fit_a_column(monkeypatch):
    names = [f"_{number} " + "a long name " * number + "W" * 5 * number for number in range(12)]
    rows = [{"experiment": name, "aggregate": "IQM", "value": 1, "low": 0, "high": 2} for name in names]
    sheets = []
    monkeypatch.setattr(_drawing, "save", lambda sheet, path: (sheet.draw_without_rendering(), sheets.append(sheet)))
    figures.aggregates(rows, names, Path("x"), width=3.25)
    (sheet,) = sheets
    box, axes = sheet.legends[0].get_window_extent(), sheet.axes[0].get_window_extent()
    assert box.x0 >= 0 and box.x1 <= 3.25 * sheet.dpi and axes.y1 < box.y0 and axes.height > 1.5 * sheet.dpi
    assert ["".join(text.partition(":")[2].split()) for text in legend(sheet)] == ["".join(n.split()) for n in names]


def test_a_curve_never_changes_its_seeds():
    curve = _runs.over_seeds(np.arange(3), np.array([[np.nan, 1, 2], [0, 3, 6], [np.nan] * 3]))
    assert (curve.x.tolist(), curve.y.tolist(), np.array(curve.band).tolist()) == ([1, 2], [2, 4], [[1, 2], [3, 6]])


def test_openai_s_mean_normalised_scores():
    means = []
    all_levels, few_levels, *_ = _baselines.sources()
    for source, held_out in ((all_levels, False), (few_levels, False), (few_levels, True)):
        final = {game: source.points(source.agents[0], game, held_out)[25_000_000] for game in scores.PROCGEN}
        means.append(np.mean([scores.normalized(np.mean(runs), game) for game, runs in final.items()]))
    assert means == pytest.approx([0.642, 0.596, 0.354], abs=5e-4)


def test_published_results_stand_beside_scores_over_the_same_window(monkeypatch):
    episodes = [(1, 0), (23_000_000, 1), (24_500_000, 20.5)]  # the last tenth has two, and the last million one
    evaluation = {"mean_return": 0, "held_out": {"mean_return": 4}}
    write_run(
        "a", 0, "ppo", evaluation, episodes=episodes, env_id="bigfish", num_levels=200, total_timesteps=24_985_600
    )
    sheets = drawn(monkeypatch, "--baselines")
    text = Path("reports/report.md").read_text()
    assert "| bigfish | 10.75 (n=1) |\n" in text and "| bigfish | 20.50 (n=1) | 12.09 ± 0.46 (n=3) |" in text
    assert "| bigfish | 4.00 (n=1) | 4.78 ± 0.70 (n=3) |" in text and "score, 1 game | 0.500 | 0.284 |" in text
    assert "openai/train-procgen (MIT licence)" in Path("reports/tables.tex").read_text()
    assert [line[-1] for line in lines(sheets["curves_by_step"])[2:]] == [[25e6, 12.093333], [25e6, 4.776667]]
    assert lines(sheets["normalized_curves"])[2][-1] == [25e6, 0.284444]
    assert [row["experiment"] for row in table("aggregates.csv")] == ["ppo_procgen"] * 3


def test_dopamine_s_agents_match_its_protocol():
    write_run("a", 1, "dqn", **DOPAMINE | {"env_id": "ALE/AirRaid-v5"})
    write_run("b", 1, "dqn", **DOPAMINE | {"env_id": "ALE/Defender-v5"})
    (match,), (problem,) = matched()
    assert match.scores(False)["Dopamine DQN (published)"] == {"air_raid": [5472.7]} and len(match.scores(False)) == 5
    assert "no figures for defender" in problem and match.normalized(match.source.agents[0], "Mean", False) is None


@pytest.mark.parametrize(
    ("algorithm", "flags", "advice"),
    [
        ("dqn", {"env_id": "Pong"}, "--env-id ALE/Pong-v5 --no-episodic-life --no-fire-reset --noop-max 0"),
        ("dqn", DOPAMINE | {"clip_rewards": False, "full_action_space": True}, "--clip-rewards --no-full-action-space"),
        ("dqn", DOPAMINE | {"total_timesteps": 9_000_000}, "--total-timesteps 10000000"),
        ("ppo", {"distribution_mode": "hard", "num_levels": 500}, "--distribution-mode easy --num-levels 200"),
    ],
)
def test_another_protocol_gets_no_baseline_but_the_flags_for_one(algorithm, flags, advice):
    write_run("a", 1, algorithm, **{"total_timesteps": 10**7} | flags)
    matches, (problem,) = matched()
    assert not matches and shlex.split(problem.partition(" runs with ")[2].partition(";")[0]) == advice.split()

"""What the figures show, and published results beside the user's."""

import itertools
import shlex
from pathlib import Path

import numpy as np
import pytest
from studies import drawn, legend, lines, notes, table, write_run

from cleanrl_utils import scores
from cleanrl_utils.errors import UsageError
from cleanrl_utils.report import baselines, tables

pytestmark = pytest.mark.quick
DOPAMINE = dict(env_id="ALE/Pong-v5", episodic_life=False, fire_reset=False, noop_max=0, total_timesteps=10**7)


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
    training, unfinished, held_out = lines(sheets["curves_by_step"])
    assert training[-1] == [987.5, 10] and held_out == [[500, 6.5], [1000, 8]] and unfinished[-1] == [395, 1000]
    assert legend(sheets["curves_by_step"]) == [
        "ppo_procgen",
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
    Path("reports/tables.tex").write_text(tables.PREAMBLE)
    (write_run("no episodes", seed=2, env_id="maze") / "summary.json").unlink()
    Path("runs/no episodes/episodes.csv").write_text("")
    assert list(drawn(monkeypatch, "--unfinished")) == ["curves_by_step", "curves_by_time"]
    left = {"report.md", "metric_mine.png", "curves_by_step.csv", "curves_by_time.csv"}
    assert {path.name for path in Path("reports").iterdir()} == left


def test_long_names_fit_a_column(monkeypatch):
    names = [f"_{number} " + "a long name " * number + "x" * 5 * number for number in range(8)]
    for number, name in enumerate(names):
        write_run(str(number), exp_name=name)
    sheets = drawn(monkeypatch, "--width", "3.25")
    curves, aggregates = sheets["curves_by_step"], sheets["aggregates"]
    curves.draw_without_rendering(), aggregates.draw_without_rendering()
    box, axes = curves.legends[0].get_window_extent(), curves.axes[0].get_window_extent()
    assert box.x0 >= 0 and box.x1 <= 3.25 * curves.dpi and axes.y1 < box.y0 and axes.height > 1.5 * curves.dpi
    assert ["".join(text.split()) for text in legend(curves)] == ["".join(name.split()) for name in names]
    boxes = [label.get_window_extent() for label in aggregates.axes[0].get_yticklabels()]
    assert all(upper.y0 > lower.y1 and lower.x0 >= 0 for upper, lower in itertools.pairwise(boxes))


def test_a_curve_never_changes_its_seeds(monkeypatch):
    for seed, points in enumerate(({1: 1, 2: 2}, {0: 0, 2: 6, 3: 9}, {})):
        write_run(str(seed), seed=seed, events=[(step, {"t": value}) for step, value in points.items()])
    drawn(monkeypatch, "--metric", "t")
    found = [[float(row[name]) for name in ("step", "value", "low", "high")] for row in table("metric_t.csv")]
    assert found == [[1, 2, 1, 3], [2, 4, 2, 6]] and notes()[0].startswith("Not drawn")


@pytest.mark.parametrize("band", ["range", "interval"])
def test_a_dense_tag_has_at_most_100_points_and_curves_that_never_meet_have_none(band, monkeypatch):
    for seed in (1, 2):
        write_run(str(seed), seed=seed, events=[(seed, {"u": 1}), *((s, {"t": s}) for s in range(900 + 50 * seed))])
    assert "metric_u" not in drawn(monkeypatch, "--metric", "t", "u", "--band", band)
    steps, values = np.array([[row["step"], row["value"]] for row in table("metric_t.csv")], float).T
    assert 90 < len(steps) <= 100 and values == pytest.approx(steps, abs=1)


def test_openai_s_mean_normalised_scores():
    means = []
    for source in baselines.sources()[:2]:
        for _, final in source.results.query("steps == 25_000_000").groupby("split", sort=False):
            means.append(np.mean([scores.normalized(np.mean(row.returns), row.game) for row in final.itertuples()]))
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


def test_dopamine_s_agents_match_its_protocol(monkeypatch):
    write_run("a", 1, "dqn", episodes=[(10**7, 1)], **DOPAMINE | {"env_id": "ALE/AirRaid-v5"})
    write_run("b", 1, "dqn", episodes=[(10**7, 1)], **DOPAMINE | {"env_id": "ALE/Defender-v5"})
    drawn(monkeypatch, "--baselines")
    means = {(row["experiment"], row["game"]): float(row["mean"]) for row in table("baselines.csv")}
    assert means["Dopamine DQN (published)", "air_raid"] == 5472.7 and len(means) == 6
    assert "no figures for defender" in "".join(notes())
    assert {row["experiment"] for row in table("normalized_curves.csv")} == {"dqn_atari"}


def test_published_means_give_a_median_curve_and_no_iqm(monkeypatch):
    write_run("a", episodes=[(10**7, 1)], algorithm="dqn", **DOPAMINE)
    for aggregate, count in (("median", 6), ("iqm", 1)):
        drawn(monkeypatch, "--baselines", "--aggregate", aggregate)
        assert len({row["experiment"] for row in table("normalized_curves.csv")}) == count
    assert "(n=1)" not in Path("reports/report.md").read_text().rpartition("| pong | 1.00 (n=1) |")[2]


@pytest.mark.parametrize(
    ("algorithm", "flags", "advice"),
    [
        ("dqn", {"env_id": "Pong"}, "--env-id ALE/Pong-v5 --no-episodic-life --no-fire-reset --noop-max 0"),
        ("dqn", DOPAMINE | {"clip_rewards": False, "full_action_space": True}, "--clip-rewards --no-full-action-space"),
        ("dqn", DOPAMINE | {"total_timesteps": 9_000_000}, "--total-timesteps 10000000"),
        ("ppo", {"distribution_mode": "hard", "num_levels": 500}, "--distribution-mode easy --num-levels 200"),
    ],
)
def test_another_protocol_gets_no_baseline_but_the_flags_for_one(algorithm, flags, advice, monkeypatch):
    write_run("a", 1, algorithm, **{"total_timesteps": 10**7} | flags)
    drawn(monkeypatch, "--baselines")
    (problem,) = (note for note in notes() if note.startswith("No baseline"))
    assert not Path("reports/baselines.csv").exists()
    assert shlex.split(problem.partition(" runs with ")[2].partition(";")[0]) == advice.split()

"""A report says what it shows, and has what a paper needs."""

import re
from pathlib import Path

import numpy as np
import pytest
from studies import drawn, lines, table, write_run

from cleanrl_utils.errors import UsageError

pytestmark = pytest.mark.quick


def labels(sheet):
    return [" ".join(text.get_text().split()) for text in sheet.texts]


def test_every_figure_names_its_score_and_the_normalised_curve_follows_it(monkeypatch):
    for name, seed, final in (("a", 1, 8), ("a", 2, 9), ("b", 1, 6)):
        run = write_run(
            f"{name}{seed}", 10, evaluation={"mean_return": final}, env_id="coinrun", seed=seed, exp_name=name
        )
        (run / "evaluations.csv").write_text("global_step,split,return,length\n500,train,5,1\n500,train,7,1\n")
    sheets = drawn(monkeypatch, "--score", "evaluation")
    assert lines(sheets["normalized_curves"]) == [[[500, 0.2], [1000, 0.7]], [[500, 0.2], [1000, 0.2]]]
    for name, sheet in sheets.items():
        assert any(("raining return" if "curves_by" in name else "evaluation return") in text for text in labels(sheet))
        assert table(f"{name}.csv")
    assert "Normalised training return" in labels(drawn(monkeypatch)["normalized_curves"])


def test_damaged_short_and_missing_runs_change_no_figure(monkeypatch, capsys):
    def figures():
        return {name: (lines(sheet), table(f"{name}.csv")) for name, sheet in drawn(monkeypatch).items()}

    for seed in (1, 2):
        write_run(f"a{seed}", 5 + seed, seed=seed, exp_name="a"), write_run(f"b{seed}", 9, seed=seed, exp_name="b")
    before = figures()
    write_run("a3", episodes=[(10, 50), (300, 50)], seed=3, exp_name="a")
    (write_run("a4", seed=4, exp_name="a") / "episodes.csv").write_text("nonsense")
    (write_run("b3", seed=3, exp_name="b") / "summary.json").unlink()
    assert figures() == before
    assert {"a3", "a4", "b3"} <= set(re.findall(r"runs/(\w+)", capsys.readouterr().out))


@pytest.mark.parametrize(
    ("band", "low", "high"), [("range", 0, 9), ("stderr", 4 - 7**0.5, 4 + 7**0.5), ("interval", 0, 9)]
)
def test_bins_and_bands_are_chosen_and_the_csv_is_what_is_drawn(band, low, high, monkeypatch):
    for seed, score in enumerate((0, 3, 9)):
        write_run(str(seed), episodes=[(100, 1), (400, 3), (600, score - 1), (1000, score + 1)], seed=seed)
    sheet, rows = drawn(monkeypatch, "--bins", "2", "--band", band)["curves_by_step"], table("curves_by_step.csv")
    assert lines(sheet) == [[[250, 2], [750, 4]]] == [[[float(row["step"]), float(row["value"])] for row in rows]]
    assert (float(rows[1]["low"]), float(rows[1]["high"])) == pytest.approx((low, high))
    outline = sheet.axes[0].collections[0].get_paths()[0].vertices
    assert np.unique(outline[outline[:, 0] == 750, 1]) == pytest.approx([low, high])


def test_each_table_has_its_own_label_and_no_advice(monkeypatch):
    for name in "ab":
        write_run(name, exp_name=name, evaluation={"mean_return": 1})
    drawn(monkeypatch)
    text = Path("reports/tables.tex").read_text()
    assert re.findall(r"\\label\{tab:(.*?)\}", text) == ["aggregates", "improvement", "training", "evaluation"]
    assert text.count(r"\caption") == 4 and "-{}-" not in text and "needs" not in text


@pytest.mark.parametrize(
    "content",
    [
        "game,low,high\nMine-v0,10,30\nCartPole-v1,0,500\n",
        "\ufeffGame;Low;High\r\nm:Mine-v0;10,0;30\r\nCartPole-v1;0;500",
    ],
)
def test_reference_scores_normalise_other_games(content, monkeypatch):
    write_run("a", 15, "ppo_gym", env_id="m:Mine-v0"), write_run("b", 375, "ppo_gym")
    Path("scores.csv").write_text(content, newline="")
    drawn(monkeypatch, "--reference-scores", "scores.csv")
    assert [float(row["normalized"]) for row in table("scores.csv")] == [0.75, 0.25]
    assert (
        float(table("aggregates.csv")[0]["value"]) == 0.5 and "own reference" in Path("reports/report.md").read_text()
    )


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("a,2,1", "low below its high"), ("a,0,1\na,0,2", "twice"), ("a,0,x", "line 2"), ('a,0,"2,500"', "decimal mark")],
)
def test_bad_reference_scores_are_refused(rows, cause, monkeypatch):
    write_run("a"), Path("scores.csv").write_text(f"game,low,high\n{rows}\n")
    with pytest.raises(UsageError, match=cause):
        drawn(monkeypatch, "--reference-scores", "scores.csv")
    assert not Path("reports").exists()

"""Reading a run's logs: as written, as a spreadsheet saves them, and damaged."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from studies import EVENTS, HEADER, drawn, notes, table, write_run
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from cleanrl_utils.errors import UsageError
from cleanrl_utils.report import tables
from cleanrl_utils.run.logs import Logs
from cleanrl_utils.storage import csv_logs, event_logs
from cleanrl_utils.system import markdown

pytestmark = pytest.mark.quick
CLEAN = HEADER + "640,-3.25,100,91.237\n1280,1234.5,1770,182.474\n"
EPISODES = [(640, -3.25, 100, 91.237), (1280, 1234.5, 1770, 182.474)]
SEMICOLONS = HEADER.replace(",", ";")
FORMS = {
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands commas": HEADER + '640,-3.25,100,91.237\n"1,280","1,234.5","1,770",182.474\n',
    "thousands points": SEMICOLONS + "640;-3,25;100;91,237\n1.280;1.234,5;1.770;182,474\n",
    "thousands spaces": SEMICOLONS + "640;\u22123,25;100;91,237\n1\xa0280;1\xa0234,5;1\xa0770;182,474\n",
    "a title": "sep=,\nMy run\n\n" + CLEAN.replace("global_step", "Global Step"),
    "empty rows and a note": CLEAN.replace("\n", ",\n") + ",,,,\n,,,,mean: 615\n",
    "sorted and reordered": "wall_time,length,return,global_step\n182.474,1770,1234.5,1.28E+03\n91.237,100,-3.25,640",
    "a torn row": CLEAN + "1920,4",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_was_saved_again_gives_the_clean_result(form):
    path = Path("episodes.csv")
    path.write_bytes(FORMS[form].encode())
    assert csv_logs.read(path).tolist() == EPISODES and csv_logs.read(path, last=1)[-1:].tolist() == EPISODES[1:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("1234.5", "#DIV/0!").strip(), "line 3: return is '#DIV/0!', not a number"),
        (CLEAN.replace("-3.25", ""), "line 2: return is ''"),
        (CLEAN.replace("640", "640.5"), "line 2: global_step is '640.5', not a whole number"),
        (CLEAN.replace(".", ","), "line 2: there are more cells than columns"),
        (SEMICOLONS + "1.000;2;5;3,125\n", "line 2: in 1.000, either . or , could be the decimal mark"),
        (CLEAN.replace("return", "score"), "line 1: the header must have exactly one column return"),
        (CLEAN.replace("\n", ",return\n", 1), "exactly one column return"),
        (CLEAN.encode("utf-16"), "save it as CSV UTF-8"),
        (CLEAN + "\0" * 99, "ends in NUL bytes"),
        (CLEAN.replace("1234.5", "nan"), "has a return that is not finite"),
    ],
)
def test_a_damaged_run_is_named_with_the_cause_and_the_rest_is_reported(content, cause, monkeypatch):
    write_run("good")
    (write_run("bad", seed=2) / "episodes.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    drawn(monkeypatch)
    assert [row["run_dir"] for row in table("scores.csv")] == ["runs/good"]
    (problem,) = notes()
    assert problem.startswith("Unreadable:") and "runs/bad (runs/bad/episodes.csv" in problem and cause in problem


def test_an_evaluation_that_is_no_number_and_a_file_cut_short_are_named(monkeypatch):
    write_run("a", evaluation={"mean_return": float("nan")})
    logged = [(step, {"charts/episodic_return": 1}) for step in range(1000)]
    write_run("b", episodes=[(step, 1) for step in range(950)], events=logged, seed=2)
    drawn(monkeypatch)
    first, second = notes()
    assert (
        "runs/a/summary.json has nan as its evaluation" in first and "950 episodes where the run logged 1000" in second
    )


def test_scores_and_curves_are_the_means_of_their_episodes(monkeypatch):
    rng, end = np.random.default_rng(0), 49_152
    steps = np.sort([0, end, *rng.integers(end, size=9000), *np.arange(40) * end // 40])
    returns = rng.normal(size=len(steps))
    write_run("a", episodes=list(zip(steps, returns, strict=True)), total_timesteps=end)
    drawn(monkeypatch, "--last-steps", "777")
    sums, counts = (np.histogram(steps, 40, weights=weights)[0] for weights in (returns, None))
    assert [float(row["value"]) for row in table("curves_by_step.csv")] == pytest.approx(sums / counts)
    assert float(table("scores.csv")[0]["training"]) == pytest.approx(returns[steps > end - 777].mean())


def test_the_search_for_a_tag_finds_what_tensorboard_s_loader_does():
    rng, tags = np.random.default_rng(0), ["loss", "loss/b", "my/loss", "é"]
    logs, path = Logs(Path, [EVENTS], 0), Path(EVENTS)
    writer = logs.writer
    for step in range(150):
        logs.scalars({tag: float(rng.integers(3)) for tag in tags if rng.random() < 0.5}, step * 256)
        writer.add_text("note", "loss\0\0\0\0\0\0\0\0" * int(rng.integers(3)), step)
    writer.add_scalar("tensor", 2.5, 7, new_style=True)
    writer.flush()
    assert list(event_logs.newest_first([path], "tensor")) == [(7, 2.5)]

    whole = path.read_bytes()
    for size in (len(whole), *rng.integers(len(whole), size=3)):
        path.write_bytes(whole[:size])
        values = [
            (event.step, value) for event in LegacyEventFileLoader(EVENTS).Load() for value in event.summary.value
        ]
        for tag in tags:
            expected = [(step, value.simple_value) for step, value in reversed(values) if value.tag == tag]
            assert list(event_logs.newest_first([path], tag)) == expected
            recent = list(event_logs.newest_first([path], tag, last_bytes=1000))
            assert recent == expected[: len(recent)] and len(recent) < 20


def test_a_missing_file_is_named():
    with pytest.raises(UsageError, match=r"x.csv cannot be read \(No such file"):
        csv_logs.read(Path("x.csv"))


def test_text_stays_text():
    assert markdown.escape("Pong__seed1 _a_ <b>") == "Pong__seed1 &#95;a&#95; &#60;b&#62;"
    assert [markdown.verbatim(path) for path in ("a/b__c", "~/_a`*")] == ["a/b__c", "`` ~/_a`* ``"]
    assert tables.latex_escape("[\\x{%}]--λΩ\n#") == r"{[}\textbackslash{}x\{\%\}]-{}-$\lambda$$\Omega$ \#"
    assert tables.beyond_pdflatex("é λ 実験") == "実験"


def test_a_large_table_is_split_and_loses_no_cell():
    header = ["Game", *(f"e{column}" for column in range(12))]
    body = [[f"g{row}", *(f"{row}.{column} ± 1.00 (n=3)" for column in range(12))] for row in range(57)]
    found = {}
    for tabular in tables.latex_tabulars(pd.DataFrame(body, columns=header).set_index("Game"), "Game", 3):
        head, *rows = (line.removesuffix(r" \\").split(" & ") for line in tabular.splitlines() if line.endswith(r"\\"))
        assert len(head) <= 4 and len(rows) <= 40
        found |= {(row[0], name): cell.split()[0] for row in rows for name, cell in zip(head[1:], row[1:], strict=True)}
    assert found == {(f"g{row}", f"e{column}"): f"{row}.{column}" for row in range(57) for column in range(12)}

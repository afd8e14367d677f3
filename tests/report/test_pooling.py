"""Which runs a report takes for one experiment, and what it calls them."""

import itertools
import json
from pathlib import Path

import pytest
from helpers import train
from studies import drawn, notes, table, write_run

from cleanrl_utils import benchmark
from cleanrl_utils.errors import UsageError
from cleanrl_utils.report import figures

pytestmark = pytest.mark.quick


def pools(*flags):
    """Each experiment's runs, and the report's remarks."""
    drawn(pytest.MonkeyPatch(), *flags)
    found = {}
    for row in table("scores.csv"):
        found.setdefault(row["experiment"].removeprefix("'"), []).append(row["run_dir"].removeprefix("runs/"))
    return found, [note for note in notes() if not note.startswith("Not comparable")]


def test_a_new_flag_at_its_default_is_the_same_experiment():
    write_run("a")
    for folder in (write_run("b", seed=2, kl=0.0), write_run("c", kl=0.5)):
        config = json.loads((folder / "config.json").read_text()) | {"defaults": {"kl": 0}}
        (folder / "config.json").write_text(json.dumps(config))
    assert pools()[0] == {"ppo_procgen kl=0": ["a", "b"], "ppo_procgen kl=0.5": ["c"]}


def test_a_run_records_its_script_s_defaults():
    saved = json.loads((train("ppo_gym", gamma=0.5) / "config.json").read_text())
    assert (saved["args"]["gamma"], saved["defaults"]["gamma"]) == (0.5, 0.99)


def test_older_atari_runs_had_the_default_protocol():
    old = write_run("old", algorithm="dqn") / "config.json"
    config = json.loads(old.read_text())
    rules = dict(episodic_life=True, clip_rewards=True, fire_reset=True, noop_max=30, full_action_space=False)
    config["args"] = {name: value for name, value in config["args"].items() if name not in rules}
    old.write_text(json.dumps(config))
    write_run("recent", algorithm="dqn", seed=2, start_e=1.0, **rules)
    assert pools() == ({"dqn_atari": ["old", "recent"]}, [])


def test_each_seed_may_fine_tune_its_own_model():
    for seed in (1, 2):
        write_run(f"a{seed}", seed=seed, load_model=f"v1/starpilot__{seed}__17{seed}0/m")
    assert pools() == ({"ppo_procgen": ["a1", "a2"]}, [])
    write_run("scratch")
    assert list(pools()[0]) == ["ppo_procgen load_model=yes", "ppo_procgen load_model=None"]
    for seed in (1, 2):
        write_run(f"b/{seed}", seed=seed, load_model=f"wide/{seed}/m")
    assert list(pools()[0].values()) == [["a1", "a2"], ["b/1", "b/2"], ["scratch"]]


def test_in_one_folder_two_models_for_a_seed_keep_all_models_apart():
    for origin, seed in ((1, 1), (1, 2), (2, 1), (2, 2)):
        write_run(f"{origin}{seed}", seed=seed, load_model=f"v{origin}/seed{seed}")
    assert pools()[0] == {f"ppo_procgen load_model=v{n}/seed{s}": [f"{n}{s}"] for n in (1, 2) for s in (1, 2)}


@pytest.mark.parametrize(
    "paths",
    [
        ("base/starpilot__seed{seed}", "base/bigfish__seed{seed}"),
        ("base/{game}__seed1/snapshots/256.m", "base/{game}__seed1/snapshots/512.m"),
    ],
)
def test_two_studies_of_fine_tuning_are_two_experiments(paths):
    for i, path in enumerate(paths):
        for game, seed in itertools.product(("starpilot", "bigfish"), (1, 2, 3)):
            write_run(f"{i}/{game}{seed}", env_id=game, seed=seed, load_model=path.format(game=game, seed=seed))
    found, problems = pools()
    assert [[run[0] for run in runs] for runs in found.values()] == [["0"] * 6, ["1"] * 6]
    assert not problems


def test_fine_tuned_runs_get_no_baseline_and_are_apart_by_their_snapshots(monkeypatch, capsys):
    for seed in (1, 2):
        write_run(str(seed), seed=seed, total_timesteps=10**6, load_model=f"base/snapshots/{seed}00.cleanrl_model")
    drawn(monkeypatch, "--baselines")
    said = capsys.readouterr()
    assert "No baseline: ppo_procgen pretraining=unknown@200 began with --load-model" in said.out
    assert not Path("reports/baselines.csv").exists()


def test_the_latex_says_what_is_not_comparable(monkeypatch):
    write_run("a", exp_name="a"), write_run("b", exp_name="b", distribution_mode="hard")
    drawn(monkeypatch)
    assert "Not comparable: the Procgen experiments differ in distribution" in Path("reports/tables.tex").read_text()


@pytest.mark.parametrize("name", ["report.md", "baselines.csv", "improvement.pdf"])
def test_a_user_s_file_in_the_way_is_left_alone(name, monkeypatch):
    write_run("a"), Path("reports").mkdir()
    Path("reports", name).write_text("# Report\n\nMine.")
    with pytest.raises(UsageError, match=f"{name} is not a report's"):
        drawn(monkeypatch)
    assert [path.read_text() for path in Path("reports").iterdir()] == ["# Report\n\nMine."]


def test_evaluations_with_another_epsilon_are_not_pooled(monkeypatch):
    for seed, epsilon in enumerate((0.05, 0.05, 0.0)):
        write_run(str(seed), seed, "dqn", {"mean_return": 10 * seed}, seed=seed, eval_epsilon=epsilon)
    assert list(pools("--score", "evaluation")[0].values()) == [["0", "1"], ["2"]]
    drawn(monkeypatch)
    text = Path("reports/report.md").read_text()
    assert "| breakout | 1.00 ± 1.00 (n=3) |" in text and "| breakout | 5.00 ± 7.07 (n=2) | 20.00 (n=1) |" in text
    assert [row["eval_epsilon"] for row in table("scores.csv")] == ["0.05", "0.05", "0.0"]


def test_labels_are_short_and_say_what_differs():
    write_run("a", exp_name="n"), write_run("b", exp_name="n", gae=False)
    write_run("c", 1, "dqn", exp_name="n", code=("dqn.py", "a = 1"))
    write_run("d", exp_name="m"), write_run("e", exp_name="m", gae=False, gamma=0.9, ent_coef=0, vf_coef=1)
    assert list(pools()[0]) == [
        *("n (x.py) gae=True", "n (x.py) gae=False", "n (dqn.py)"),
        *("m gamma=0.999 +3 more", "m gamma=0.9 +3 more"),
    ]


@pytest.mark.parametrize(("flag", "values"), [("num_levels", [500, 200]), ("precision", ["tf32", "bf16"])])
def test_a_grid_s_variants_are_experiments_in_the_order_typed(flag, values):
    flags = ["--env-ids", "starpilot", "--command", "x", "--num-seeds", "2", "--out", "runs"]
    jobs = benchmark.plan(benchmark.parse([*flags, "--grid", f"{flag}={values[0]},{values[1]}"]))
    for job, value in zip(jobs, values * 2, strict=True):
        write_run(job.name, seed=job.seed, **{flag: value})
    benchmark.write_manifest(jobs, Path("runs"))
    assert pools() == ({f"ppo_procgen {flag}={v}": [j.name for j in jobs[i::2]] for i, v in enumerate(values)}, [])


def test_experiments_are_named_by_label_or_folder_and_ordered():
    (
        write_run("old/a", code=("x.py", "a = 1")),
        write_run("new/a", code=("x.py", "a = 2")),
        write_run("z", gae=False, code=("x.py", "a = 2")),
    )
    found, problems = pools("--name", "runs/old", "Before", "--name", "ppo_procgen gae=False", "=1", "--order", "=1")
    assert list(found.items()) == [("=1", ["z"]), ("ppo_procgen gae=True", ["new/a"]), ("Before", ["old/a"])]
    assert not problems


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--name", "c", "C"], "no experiment 'c'. There are:\n  a\n  b"),
        (["--name", ".", "C", "--name", "..", "D"], "no experiment '..'"),
        (["--name", "a", "b"], "would be called 'b'"),
        (["--order", "c"], "--order: there is no experiment 'c'"),
        (["--metric", "my/tags"], "no run of this report has logged 'my/tags'"),
        (["--width", "nan"], "in inches"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(flags, cause, monkeypatch):
    write_run("a", exp_name="a", events=[(1, {"my/tag": 1})]), write_run("b", exp_name="b")
    with pytest.raises(UsageError, match=cause):
        drawn(monkeypatch, *flags)
    assert not Path("reports").exists()


def test_experiments_are_told_apart():
    styles = [figures.style(number) for number in range(100)]
    assert len({style["color"] for style in styles[:12]}) == 12 and len({tuple(s.values()) for s in styles}) == 100


def test_tuned_values_are_shortened_and_stay_apart():
    for number, rate in enumerate((0.000123456789, 0.000123456788, 0.5)):
        write_run(str(number), exp_name="t", learning_rate=rate)
    assert list(pools()[0]) == ["t learning_rate=0.000123457", "t learning_rate=0.000123457 #2", "t learning_rate=0.5"]


def test_each_of_the_user_s_environments_may_have_its_own_budget():
    write_run("a", 1, "ppo_gym"), write_run("b", 1, "ppo_gym", env_id="Acrobot-v1", total_timesteps=1001)
    assert pools()[0] == {"ppo": ["b", "a"]}
    write_run("c", 1, "ppo_gym", seed=2, total_timesteps=1001)
    with pytest.raises(UsageError, match="different protocols: CartPole-v1 total_timesteps"):
        pools()


def test_an_unfinished_run_of_another_protocol_is_not_drawn(monkeypatch):
    write_run("a")
    for seed, flags in ((2, {"distribution_mode": "hard"}), (3, {"total_timesteps": 2000})):
        (write_run(str(seed), episodes=[(500, seed)], seed=seed, **flags) / "summary.json").unlink()
    drawn(monkeypatch, "--unfinished")
    assert [row["value"] for row in table("curves_by_step.csv") if row["split"] == "unfinished"] == ["3.0"]
    assert any(note.startswith("Not drawn: runs/2") for note in notes())


def test_a_seed_that_one_game_lacks_is_listed(monkeypatch):
    for name, game, seed in (("a", "maze", 1), ("b", "maze", 2), ("c", "ninja", 1)):
        write_run(name, env_id=game, seed=seed)
    drawn(monkeypatch)
    assert notes() == ["Uneven: ppo_procgen has no finished ninja run for seeds 2"]

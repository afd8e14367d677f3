"""Reports as papers have them: settings for each environment, many trials, one environment, and MuJoCo's baselines."""

from pathlib import Path

import pytest
from helpers import python, train, words
from studies import drawn, legend, lines, notes, table, write_run

from cleanrl_utils.errors import UsageError
from cleanrl_utils.evals import Evaluation
from cleanrl_utils.scores import SUITES


def scores():
    return {(row["experiment"], row["game"], float(row["training"])) for row in table("scores.csv")}


def test_an_algorithm_that_is_tuned_for_each_environment_is_one_column_with_its_settings(monkeypatch):
    write_run("zoo/a", 1, "ppo_gym", learning_rate=0.001, env_kwargs='{"a_b": "50%"}')
    write_run("zoo/b", 2, "ppo_gym", env_id="Acrobot-v1", total_timesteps=1001)
    drawn(monkeypatch, "--name", "runs/zoo", "PPO")
    assert scores() == {("PPO", "CartPole-v1", 1), ("PPO", "Acrobot-v1", 2)}
    assert "| Acrobot-v1 | 1001 | {} | 0.00025 |" in Path("reports/report.md").read_text().replace("\\", "")
    latex = Path("reports/tables.tex").read_text()
    assert r"a\_b" in latex and r"50\%" in latex and "Settings by environment: the runs of PPO differ in" in latex

    write_run("zoo/c", 7, "ppo_gym", env_id="Acrobot-v1", total_timesteps=1001, seed=2, gamma=0.5)
    drawn(monkeypatch, "--name", "runs/zoo", "PPO")
    assert {name for name, game, _ in scores() if game == "Acrobot-v1"} == {"PPO gamma=0.5", "PPO gamma=0.99"}


def test_games_may_have_their_own_budgets_under_a_name_and_one_game_may_not(monkeypatch):
    write_run("a", 1, env_id="maze"), write_run("b", 2, env_id="ninja", total_timesteps=1001)
    drawn(monkeypatch, "--name", "runs", "PPO")
    assert notes() == ["Settings by environment: the runs of PPO differ in total_timesteps"]
    write_run("c", 2, env_id="ninja", seed=2)
    with pytest.raises(UsageError, match="different protocols: total_timesteps"):
        drawn(monkeypatch, "--name", "runs", "PPO")


def test_figures_of_many_trials_show_the_best_and_tables_have_all(monkeypatch):
    for trial in range(40):
        write_run(str(trial), trial, exp_name="t", learning_rate=(trial + 1) / 7)
    sheets = drawn(monkeypatch)
    rates = sorted(float(name.split("=")[1]) for name in legend(sheets["curves_by_step"]))
    assert rates == [round(i / 7, 5) for i in range(29, 41)]
    assert sheets["aggregates"].get_figheight() < 4 and len(table("aggregates.csv")) == 3 * 40


def test_one_environment_has_one_aggregate_and_its_id_as_it_is(monkeypatch):
    for seed in (1, 2):
        write_run(str(seed), seed, "ppo_gym", env_id="my_env:Grid_World-v0", seed=seed)
    Path("scale.csv").write_text("game,low,high\n,(return),(return)\n# random, and best, play\nGrid_World-v0,0,10\n")
    sheets = drawn(monkeypatch, "--reference-scores", "scale.csv")
    assert [axes.get_title() for axes in sheets["aggregates"].axes] == ["Mean"]
    assert sheets["curves_by_step"].axes[0].get_title() == "my_env:Grid_World-v0"
    assert float(table("aggregates.csv")[0]["value"]) == pytest.approx(0.15)


def test_the_report_states_the_flags_that_were_set(monkeypatch):
    train("ppo_gym", "runs/a", ent_coef=0.5)
    drawn(monkeypatch)
    assert "coef 0.5" in Path("reports/report.md").read_text()


def test_deterministic_and_sampled_evaluations_are_not_averaged(monkeypatch):
    for seed, score in ((1, 10), (2, 20)):
        write_run(str(seed), 1, "sac", {"mean_return": score}, seed=seed, eval_deterministic=seed == 1)
    for flags in ([], ["--score", "evaluation"]):
        drawn(monkeypatch, *flags)
        assert "| Hopper-v4 | 10.00 (n=1) | 20.00 (n=1) |" in Path("reports/report.md").read_text()


def test_a_misspelt_reference_score_gets_a_hint(monkeypatch):
    write_run("a", 1, "ppo_gym"), Path("scale.csv").write_text("game,low,high\ncartpole-v1,0,500\n")
    drawn(monkeypatch, "--reference-scores", "scale.csv")
    assert "Not matched: --reference-scores has cartpole-v1; did you mean CartPole-v1?" in notes()


def test_episodes_that_all_last_until_their_time_limit_are_not_remarked_on():
    assert str(Evaluation([1, 1], [5, 5], [True, True], limit="time limit")).endswith("over 2 episodes")
    assert str(Evaluation([1, 1], [5, 3], [True, False], limit="time limit")).endswith("(1 reached the time limit)")


def test_a_run_whose_n_steps_never_fill_says_that_it_makes_no_update(capsys):
    train("rainbow", n_step=20, learning_starts=0, total_timesteps=40)
    assert "ends before its first update, at step 41" in capsys.readouterr().out


def test_help_opens_with_an_example():
    said = python(*words("sac")[:1], "--help")
    assert said.startswith("Example:\n    python sac_continuous_action.py --env-id Hopper-v4\n")
    assert said.index("--env-id STR") < said.index("--tau") < said.index("--run-dir")


def test_the_five_mujoco_tasks_get_five_panels_with_published_returns(monkeypatch):
    for env_id in SUITES["mujoco-5"]:
        episodes = [(1000, 0), (299_000, 5)]
        write_run(env_id, 1, "sac", {"mean_return": 9}, episodes=episodes, env_id=env_id, total_timesteps=300_000)
    figure = drawn(monkeypatch, "--baselines")["curves_by_step"]
    assert len(figure.axes) == 5 and "SAC (published)" in legend(figure)
    assert [[50_000, 448], [100_000, 747], [200_000, 2296], [300_000, 3532]] in lines(figure)
    assert "| HalfCheetah-v4 | 9.00 (n=1) | 8593 ± 1016 (n=10) |" in Path("reports/report.md").read_text()

"""The manual's edits, applied to the real scripts."""

import csv
import re
import shlex
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from copies import edited, from_docs
from helpers import ROOT, SCRIPTS, python, scalars, state, stop_at, summary, train, weights

from cleanrl_utils import cli, enjoy
from cleanrl_utils.errors import Stopped
from cleanrl_utils.report import __main__ as report


@pytest.mark.parametrize(("stem", "algorithm", "updates"), [("my_idea", "mine", 30), ("ppo_aux", "ppo", 12)])
def test_a_copy_trains_stops_resumes_plays_uploads_and_is_reported(stem, algorithm, updates, hub, monkeypatch):
    if stem == "ppo_aux":
        script, flags = from_docs("ppo_aux.py"), {"total_timesteps": 192}
    else:
        script = edited("rainbow", ('"rainbow"', '"mine"'), ("nn.ReLU(), linear", "nn.SiLU(), linear"))
        flags = {"total_timesteps": 200, "eval_epsilon": 0.5, "max_episode_frames": 200}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(160, patch, signal.SIGINT)
        script.run("runs/copy", save_model=True, **flags)
    script.train(script.Args(resume="runs/copy"))
    result = summary("runs/copy")
    assert (result["global_step"], result["gradient_steps"]) == (flags["total_timesteps"], updates)

    modules = {path.name for path in Path().glob("*.py")}
    for module in modules:  # the run folder must be enough
        Path(module).unlink()
    assert enjoy.enjoy(enjoy.Args(run_dir="runs/copy", cuda=False)).as_dict() == result["evaluation"]

    python("-m", "cleanrl_utils.huggingface", "runs/copy")
    (files,) = hub.repos.values()
    assert modules | {f"{stem}.cleanrl_model"} <= files.keys() and algorithm.upper() in files["README.md"].decode()

    report.main(["runs", "--score", "evaluation", "--out", "report"])
    (row,) = csv.DictReader(Path("report/scores.csv").read_text().splitlines())
    assert row["experiment"] == stem and float(row["evaluation"]) == result["evaluation"]["mean_return"]


def test_the_kl_penalty_is_logged_and_changes_learning_unless_it_is_zero():
    script, plain = from_docs("ppo_kl.py"), weights(train("ppo_gym", "plain"))
    torch.testing.assert_close(weights(script.run("none", kl_coef=0)), plain, atol=0, rtol=0)
    logged = scalars(run := script.run(kl_coef=50))
    np.testing.assert_allclose(
        np.array(logged["losses/kl_penalty"]), logged["losses/approx_kl"] * np.array([1, 50]), 1e-4
    )
    assert not torch.equal(weights(run)["actor.4.weight"], plain["actor.4.weight"])


def test_the_recurrent_copy_plays_cartpole_and_sees_no_velocity():
    script, flags = from_docs("ppo_blind.py"), dict(env_id="BlindCartPole", network="flat")
    pixels, _ = script.make_envs(script.Args(), seeds=[7]).reset(seed=[7])
    (place, _, angle, _), _ = gym.make("CartPole-v1").reset(seed=7)
    np.testing.assert_allclose(pixels, [[[[place, 10 * angle]]]])
    evaluation = summary(script.run(**flags, save_model=True))["evaluation"]
    assert evaluation["returns"] == evaluation["lengths"]
    assert enjoy.enjoy(enjoy.Args(run_dir="run", cuda=False)).as_dict() == evaluation


def test_the_example_of_a_priority_ring():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "rainbow.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["drawn"].tolist() == np.repeat([4, 5, 6, 7], 8).tolist() and set(names["probabilities"]) == {0.25}


@pytest.mark.parametrize("minibatch", [32, 64])
def test_auxiliary_weights_move_as_under_plain_autograd(minibatch, capsys):
    flags = dict(total_timesteps=256, num_steps=32, num_minibatches=128 // minibatch, network="cnn_small")
    ours = state(from_docs("ppo_aux.py").run("ours", **flags))["parts"]["predictor"]
    assert "taken whole" not in capsys.readouterr().out
    script = from_docs("ppo_aux.py", ("accelerator.in_pieces(accelerator.forward(ppo_loss))", "ppo_loss"))
    plain = state(script.run("plain", **flags))["parts"]["predictor"]
    shutil.rmtree("plain")
    first = state(script.run("plain", **flags, learning_rate=1e-30))["parts"]["predictor"]
    for name, tensor in plain.items():
        assert (ours[name] - tensor).norm() < 1e-2 * (tensor - first[name]).norm(), name


def test_the_copy_is_played_from_its_run_folder_only_if_this_account_trained_it():
    run = from_docs("ppo_aux.py").run(save_model=True)
    (run / "predictor.py").write_text("open('ran', 'w')")
    assert enjoy.enjoy(enjoy.Args(run_dir="run", cuda=False)).returns == summary(run)["evaluation"]["returns"]
    assert not Path("ran").exists()


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.quick
def test_every_link_and_every_page_that_the_code_names_exists():
    links = [(page, link) for page in PAGES for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', page.read_text())]
    for source in [ROOT / "Makefile", *ROOT.glob("*.py"), *ROOT.glob("[bc]*/**/*.py")]:
        links += [(PAGES[0], link) for link in re.findall(r"docs/[\w-]+\.md", source.read_text())]
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page.name, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (
                page.name,
                link,
            )


@pytest.mark.quick
def test_every_training_command_in_the_manual_parses():
    by_file, count = {Path(script.__file__).name: script for script in SCRIPTS.values()}, 0
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL):
            for name, flags in re.findall(r'(?:^|")python (\w+\.py)((?:\'.*?\'|[^"\n])*)', block, re.MULTILINE):
                if name in by_file and "--resume" not in flags:
                    count += bool(cli.parse(by_file[name].Args, shlex.split(flags, comments=True)))
    assert count > 30

"""The manual's edits, applied to the real scripts."""

import csv
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from copies import from_docs
from helpers import python, random_batch, scalars, spaces, state, stop_at, summary, train, weights

from cleanrl_utils import enjoy
from cleanrl_utils.errors import Stopped
from cleanrl_utils.report import __main__ as report
from cleanrl_utils.run import Run
from cleanrl_utils.storage import checkpoint


@pytest.mark.parametrize(
    ("name", "algorithm", "updates"),
    [("per_atari.py", "per", 30), ("c51_atari.py", "c51", 30), ("ppo_aux.py", "ppo", 12)],
)
def test_a_copy_trains_stops_resumes_plays_uploads_and_is_reported(name, algorithm, updates, hub, monkeypatch):
    script, stem = from_docs(name), Path(name).stem
    flags = {"total_timesteps": 200, "eval_epsilon": 0.5} if "atari" in name else {"total_timesteps": 192}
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
    script, plain = from_docs("ppo_kl.py"), weights(train("ppo", "plain"))
    torch.testing.assert_close(weights(script.run("none", kl_coef=0)), plain, atol=0, rtol=0)
    logged = scalars(run := script.run(kl_coef=50))
    np.testing.assert_allclose(
        np.array(logged["losses/kl_penalty"]), logged["losses/approx_kl"] * np.array([1, 50]), 1e-4
    )
    assert not torch.equal(weights(run)["actor.weight"], plain["actor.weight"])


def test_priorities_survive_two_resumes(monkeypatch):
    monkeypatch.setattr(checkpoint, "CHUNK_ITEMS", 16)  # so that whole chunks change after they were saved
    script, seen, start, finish = from_docs("per_atari.py"), [], Run.start, Run.finish

    def note(run):
        seen.append(run._parts["replay"].steps.data["priority"].copy())

    monkeypatch.setattr(Run, "start", lambda run, *a, **k: (start(run, *a, **k), note(run)))
    monkeypatch.setattr(Run, "finish", lambda run: (note(run), finish(run)))
    for steps in (120, 160, 200):
        script.run(total_timesteps=steps, buffer_size=400)
    _, first, first_again, second, second_again, _ = seen
    assert np.array_equal(first, first_again) and np.array_equal(second, second_again)
    assert (first[:112] != second[:112]).sum() > 10


def test_c51_projects_as_the_paper_s_loop_does():
    script, batch = from_docs("c51_atari.py"), random_batch("dqn", 6)
    batch = batch._replace(rewards=torch.tensor([0, 1, -1, 0.4, 15, 1]), discounts=torch.tensor([0.99] * 5 + [0]))
    network = script.QNetwork(spaces("dqn"))
    probs = network.log_probs(batch.next_obs).exp()[range(6), network(batch.next_obs).argmax(1)].detach().numpy()
    expected = np.zeros((6, 52))
    for row, atom in np.ndindex(6, 51):
        place = (np.clip(float(batch.rewards[row] + batch.discounts[row] * (atom * 0.4 - 10)), -10, 10) + 10) / 0.4
        expected[row, int(place)] += probs[row, atom] * (1 - place % 1)
        expected[row, int(place) + 1] += probs[row, atom] * (place % 1)
    np.testing.assert_allclose(script.td_target(network, network, batch, False), expected[:, :51], atol=1e-5)


@pytest.mark.parametrize("minibatch", [32, 64])
def test_auxiliary_weights_move_as_under_plain_autograd(minibatch, capsys):
    flags = dict(total_timesteps=256, num_steps=32, num_minibatches=128 // minibatch)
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

"""The Hub, through the real client and a loopback server; wandb, offline; and videos."""

import hashlib
import json
import re
import shlex
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from copies import edited
from helpers import contents, network, python, same, scalars, summary, train, video_frames, weights, words
from hub_server import TOKEN
from huggingface_hub import ModelCard
from huggingface_hub.utils import validate_repo_id

import ppo_procgen
from cleanrl_utils import cli, huggingface, video
from cleanrl_utils.huggingface import model_card


def arguments_in(text, start):
    return shlex.split(next(line for line in text.splitlines() if line.startswith(start)))[1:]


def check_card_command(hub, repo, run):
    card = hub.repos[repo]["README.md"].decode()
    python(*arguments_in(card, "python -m cleanrl_utils.enjoy"), "--json", "played.json", "--no-cuda")
    played, expected = json.loads(Path("played.json").read_text()), summary(run)["evaluation"]
    assert (played["returns"], played["lengths"]) == (expected["returns"], expected["lengths"])
    assert not any(name.endswith(".py") for name in hub.downloads)
    data = ModelCard(card).data
    assert data.tags == [played["env_id"], "reinforcement-learning", "deep-reinforcement-learning"]
    assert data.eval_results[0].metric_value == f"{np.mean(played['returns']):.2f} +/- {np.std(played['returns']):.2f}"
    return card


def test_dqn_uploads_through_a_503_and_the_card_s_command_repeats_its_returns(hub):
    hub.commit_failures = [503]
    flags = dict(env_id="ALE/Breakout-v5", seed=4, eval_epsilon=0.5, double_q=True, capture_video=True, hf_entity="lab")
    output = python(*words("dqn", **flags, upload_model=True, run_dir="run"))
    repo = "lab/ALE-Breakout-v5-dqn_atari-seed4"
    assert f"Uploaded: {hub.url}/{repo}" in output and hub.commits == 1 and not hub.commit_failures
    events = f"events.out.tfevents.{next(Path('run').glob('events*')).name.split('.')[3]}.run.0"
    assert set(hub.repos[repo]) == {
        "README.md",
        "config.json",
        "dqn_atari.cleanrl_model",
        "dqn_atari.py",
        "replay.mp4",
        events,
    }
    card = check_card_command(hub, repo, "run")
    assert "replay.mp4" in card and "--double-q" in card


def test_ppo_with_no_video_survives_a_refusal_and_uploads_later(hub):
    hub.commit_failures = [403, 403]
    flags = dict(exp_name="my idea", num_levels=3, pool_head=True, seed=2)
    output = python(*words("ppo", **flags, upload_model=True, run_dir="a run"), code=1)
    assert hub.commit_failures.pop() == 403 and "Traceback" not in output  # not retried
    (repo,), before = hub.repos, contents("a run")
    assert re.fullmatch("tester/starpilot-my-idea-[0-9a-f]{8}-seed2", repo)
    hub.repos[repo]["replay.mp4"] = b"from an earlier upload"
    python(*arguments_in(output, "python -m cleanrl_utils.huggingface"))
    assert contents("a run") == before and "replay.mp4" not in hub.repos[repo]
    card = check_card_command(hub, repo, "a run")
    assert "replay.mp4" not in card
    ppo_procgen.train(
        cli.parse(
            ppo_procgen.Args,
            [*arguments_in(card, "python downloaded/ppo_")[1:], "--run-dir=again", "--no-cuda", "--eval-episodes=1"],
        )
    )
    assert same(weights("again"), weights("a run"))


def test_the_card_of_a_script_edited_under_its_own_name_plays_that_script(hub):
    script = edited("ppo", ("x.relu()", "x.tanh()"), name="mine.py")
    Path("mine.py").rename("ppo_procgen.py")
    script.__file__ = "ppo_procgen.py"
    python("-m", "cleanrl_utils.huggingface", script.run(save_model=True))
    (repo,) = hub.repos
    assert "--script downloaded/ppo_procgen.py" in hub.repos[repo]["README.md"].decode()
    assert "--script" in python("-m", "cleanrl_utils.enjoy", "--hf-repository", repo, code=2)


def test_a_503_from_xet_is_retried(hub):
    run, hub.xet_failures = train("ppo", save_model=True, eval_episodes=1), 1
    xet = {"HF_HUB_DISABLE_XET": "0", "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms", "HF_XET_TELEMETRY_ENABLED": "0"}
    assert "trying again" in python("-m", "cleanrl_utils.huggingface", run, **xet)
    model, (files,) = (run / "ppo_procgen.cleanrl_model").read_bytes(), hub.repos.values()
    assert files["ppo_procgen.cleanrl_model"] == hashlib.sha256(model).hexdigest() and hub.xet_bytes > len(model) / 2


def test_cleanrl_s_command_plays_its_model_and_again_from_the_cache(hub):
    torch.save(network("dqn").state_dict(), "model")
    hub.repos["cleanrl/BreakoutNoFrameskip-v4-dqn_atari-seed1"] = {
        "dqn_atari.cleanrl_model": Path("model").read_bytes()
    }
    command = ["-m", "cleanrl_utils.enjoy", "--eval-episodes=1", "--eval-epsilon=1", "--no-cuda"]
    online = python(*command, "--env-id", "BreakoutNoFrameskip-v4")
    offline = python(*command, "--gym-id", "BreakoutNoFrameskip-v4", HF_HUB_OFFLINE="1")
    assert "episode 0: return" in online and online.splitlines()[-3:] == offline.splitlines()[-3:]


def test_different_names_get_different_repositories():
    names = ["実験一", "別の実験", "a b", "a-b", "a--b", "a/b", "x" * 90, "x" * 91]
    assert len({huggingface.default_repo_id("lab", "Pong", name, 1) for name in names}) == len(names)
    assert huggingface.default_repo_id("lab", "ALE/Pong-v5", "a-b_c", 1) == "lab/ALE-Pong-v5-a-b_c-seed1"


@pytest.mark.parametrize(
    ("token", "entity", "cause"),
    [("", "", "needs a Hub token"), ("hf_old", "", "hf auth login"), (TOKEN, "other", "tester, lab")],
)
def test_credentials_are_checked_before_training(hub, token, entity, cause):
    output = python(*words("ppo_gym", upload_model=True, hf_entity=entity), code=2, HF_TOKEN=token)
    assert cause in output and len(output.splitlines()) <= 2 and not Path("runs").exists() and not hub.repos


def test_users_text_stays_text():
    name = "x|<script>`$(rm)`: [a](b)\n```"
    validate_repo_id(huggingface.default_repo_id("", "ALE/Pong-v5", name + "é--.." * 40, 1))
    card = model_card.write({"env_id": "a: b", "seed": 1, "note": name}, [1.0], "user/repo", "DQN", "my idea.py", False)
    assert ModelCard(card).data.tags[0] == "a: b"
    assert not re.search(r"[<`\[]", card.partition("## Hyperparameters")[2])
    command = re.search(r"````sh\n.*?\n(python .*?)\n````\n", card, re.DOTALL)[1]
    assert shlex.split(command) == [
        "python",
        "downloaded/my idea.py",
        "--env-id",
        "a: b",
        "--seed",
        "1",
        "--note",
        name,
        "--save-model",
    ]


def test_wandb_holds_metrics_code_and_video_and_keeps_its_run():
    python(*words("ppo", track=True, capture_video=True, save_model=True, run_dir="run"))
    (stored,) = Path("wandb").glob("offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "history", str(stored), "--keys", "*"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = json.loads(output)["rows"]
    for tag, points in scalars("run").items():
        step = "eval/episode" if tag == "eval/episodic_return" else "global_step"
        mirrored = [(row[step], row[tag]) for row in rows if tag in row]
        assert tag.startswith("hyperparameters") or np.allclose(mirrored, points, rtol=1e-5), tag
    assert b"ppo_procgen.py" in stored.read_bytes() and b"ent_coef" in stored.read_bytes()
    for folder in ("videos", "eval"):
        meta, frames = video_frames(
            next(path for path in stored.parent.rglob("*.mp4") if (path.parent.name == "eval") == (folder == "eval"))
        )
        assert (meta["codec"], meta["fps"], meta["size"]) == ("h264", 15, (512, 512)) and "yuv420p" in meta["pix_fmt"]
        assert np.abs(frames[0].astype(int) - frames[-1]).mean() > 1 and np.ptp(frames[0], axis=2).mean() > 3

    assert "will be ignored" not in python(*words("ppo", track=True, total_timesteps=128, run_dir="run"))
    assert [path.name for path in Path("wandb").glob("offline-run-*/*.wandb")] == [stored.name] * 2


def test_atari_training_video_has_a_colour_frame_a_step():
    train("dqn", capture_video=True, total_timesteps=40)
    meta, frames = video_frames(next(Path("videos").rglob("episode-0.mp4")))
    assert (meta["size"], len(frames)) == ((320, 420), 20) and np.ptp(frames[0], axis=2).max() > 100


def test_recording_streams_to_disk_and_never_overwrites():
    frame = np.zeros((400, 100, 3), np.uint8)
    for name in ("episode-0.mp4", "episode-0-2.mp4"):
        recorder = video.Recorder("clips")
        recorder.add(frame)
        tracemalloc.start()
        for i in range(60):
            recorder.add(frame + i)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        recorder.end_episode()
        assert peak < 5 * frame.nbytes and Path("videos/clips", name).exists()
    assert [n for n in range(3001) if video.is_recorded(n)] == [n**3 for n in range(11)] + [2000, 3000]


def test_a_dead_encoder_does_not_end_training(capsys):
    recorder, frame = video.Recorder("clips"), np.zeros((210, 160, 3), np.uint8)
    recorder.add(frame)
    for child in psutil.Process().children():
        if "ffmpeg" in child.name():
            child.send_signal(signal.SIGKILL)
    while recorder.recording:
        recorder.add(frame)
    recorder.end_episode()
    assert "recording stopped" in capsys.readouterr().out and not list(Path("videos").rglob("*.mp4"))

"""`ppo.py` and `ppo_atari.py`: their targets, every kind of observation, and the manual's examples."""

import gc
import json
import re
import shlex
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from copies import edited
from gymnasium import spaces
from helpers import ROOT, SCRIPTS, episodes, python, same, small_args, summary, train, video_frames, weights
from studies import table

import ppo
from benchmarks.scripts import flags_of
from cleanrl_utils import enjoy, load_agent
from cleanrl_utils.errors import UsageError


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


class Spy(gym.vector.VectorWrapper):
    def __init__(self, envs):
        super().__init__(envs)
        self.steps = []

    def reset(self, **options):
        self.obs, infos = self.env.reset(**options)
        return self.obs, infos

    def step(self, actions):
        result = obs, rewards, terminations, truncations, infos = self.env.step(actions)
        done = terminations | truncations
        led_to = np.stack([infos["final_obs"][i] if done[i] and truncations[i] else obs[i] for i in range(len(obs))])
        self.steps.append((self.obs.copy(), rewards.copy(), terminations, done, led_to))
        self.obs = obs
        return result


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("ppo_gym", {"env_kwargs": '{"max_episode_steps": 14}', "norm_obs": False}),
        ("ppo_continuous", {"env_id": "Hopper-v4", "env_kwargs": '{"max_episode_steps": 16}', "norm_obs": False}),
        ("ppo_atari", {"max_episode_frames": 190}),
    ],
)
def test_advantages_across_endings_and_time_limits_are_the_naive_sum(algorithm, flags, monkeypatch):
    script, seen = SCRIPTS[algorithm], {}
    make_envs, make_network, gae = script.make_envs, script.make_network, script.gae
    monkeypatch.setattr(script, "make_envs", lambda *inputs: seen.setdefault("envs", Spy(make_envs(*inputs))))
    monkeypatch.setattr(script, "make_network", lambda *inputs: seen.setdefault("agent", make_network(*inputs)))
    monkeypatch.setattr(script, "gae", lambda *inputs: seen.setdefault("advantages", gae(*inputs)))
    flags |= dict(num_envs=2, num_steps=64, total_timesteps=128, gamma=0.9, gae_lambda=0.8, learning_rate=1e-30)
    train(algorithm, **flags)

    obs, rewards, terminals, dones, led_to = map(np.array, zip(*seen["envs"].steps, strict=True))
    if hasattr(script, "RewardScaler"):  # a bootstrapped value is on that scale already
        rewards = script.RewardScaler(2, 0.9)(rewards, dones)
    with torch.no_grad():
        now, then = (np.stack([seen["agent"](torch.from_numpy(step))[-1] for step in x]) for x in (obs, led_to))
    errors, expected = rewards + 0.9 * then * ~terminals - now, np.zeros((64, 2))
    for t, game in np.ndindex(64, 2):
        for later in range(t, 64):
            expected[t, game] += (0.9 * 0.8) ** (later - t) * errors[later, game]
            if dones[later, game]:
                break
    assert terminals.any() and (dones & ~terminals).any() and np.abs(then[dones & ~terminals]).min() > 1e-3
    np.testing.assert_allclose(seen["advantages"], expected, atol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("algorithm", "keys", "parameters"),
    [
        ("ppo_gym", "critic.0 critic.2 critic.4 actor.0 actor.2 actor.4", 9155),
        ("ppo_atari", "network.0 network.2 network.4 network.7 actor critic", 1_686_693),
    ],
)
def test_the_networks_are_cleanrl_s(algorithm, keys, parameters):
    script = SCRIPTS[algorithm]
    state = script.make_network(
        script.Args(**flags_of(script, norm_obs=False)), script.make_envs(script.Args(), [1])
    ).state_dict()
    assert list(state) == [f"{key}.{kind}" for key in keys.split() for kind in ("weight", "bias")]
    assert sum(map(torch.numel, state.values())) == parameters


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8), lambda cue: np.resize(np.uint8([255 * cue, 255 - 255 * cue]), shape)


OBSERVATIONS = {
    "vector": (spaces.Box(0, 1, (2,), np.float64), lambda cue: np.array([cue, 1.0 - cue])),
    "matrix": (spaces.Box(0, 1, (2, 2), np.int64), lambda cue: np.full((2, 2), cue)),
    "number": (spaces.Discrete(2, start=5), lambda cue: 5 + cue),
    "dict": (
        spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiBinary(1)),
        lambda cue: {"a": cue, "b": np.ones(1, np.int8)},
    ),
    "tuple": (spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]), lambda cue: (2, cue)),
    "grey": picture(5, 6),
    "colours last": picture(5, 6, 3),
    "colours first": picture(3, 36, 40),
    "text": (spaces.Sequence(spaces.Discrete(2)), lambda cue: (cue,)),
}


class Cue(gym.Env):
    """The action that names the cue earns 1. Actions are -1 and 0."""

    def __init__(self, kind):
        (self.observation_space, self.show), self.action_space = OBSERVATIONS[kind], spaces.Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue), {}

    def step(self, action):
        return self.show(self.cue), float(action + 1 == self.cue), True, False, {}


gym.register("Cue-v0", Cue, disable_env_checker=True)


@pytest.mark.parametrize("kind", list(OBSERVATIONS)[:-1])
def test_it_learns_from_every_kind_of_observation(kind):
    flags = dict(total_timesteps=768, num_envs=8, update_epochs=2, learning_rate=1e-3 if "colours" in kind else 1e-2)
    run = train(
        "ppo_gym", env_id="Cue-v0", env_kwargs=json.dumps({"kind": kind}), **flags, save_model=True, eval_episodes=32
    )
    assert summary(run)["evaluation"]["mean_return"] > 0.85
    assert ("network.0.weight" in weights(run)) == (kind in ("grey", "colours last", "colours first"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "flags", "cause"), [("text", {}, "no fixed size"), ("number", {"capture_video": True}, "render_modes")]
)
def test_what_it_cannot_do_is_refused_before_training(kind, flags, cause):
    with pytest.raises(UsageError, match=cause):
        train("ppo_gym", env_id="Cue-v0", env_kwargs=json.dumps({"kind": kind}), **flags)
    assert not list(Path().iterdir())


@pytest.mark.quick
def test_a_late_time_limit_is_refused():
    with pytest.raises(UsageError, match="before RecordEpisodeStatistics"):
        edited("ppo_gym", ("    return env\n", "    return gym.wrappers.TimeLimit(env, 5)\n")).run("late")


PAYING = """
import gymnasium as gym, pathlib
class Game(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None): return 0, {}
    def step(self, action): return 0, PAY, True, False, {}
"""


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_each_run_and_agent_has_the_version_of_the_game_that_it_trained_on(monkeypatch, capsys):
    def write(pay):
        Path("rules.py").write_text(PAYING.replace("PAY", pay))

    def pay_in(run):
        return summary(train("ppo_gym", run, env_id="paying:Paying-v0"))["training_return"]

    def pay_of(agent):
        envs = agent.make_envs([1])
        return envs.step(agent.act(envs.reset()[0]))[1][0]

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("paying.py").write_text("import gymnasium as gym\ngym.register('Paying-v0', entry_point='rules:Game')")
    write("1")
    assert pay_in("one") == 1
    write("float(pathlib.Path(__file__).with_name('pay.txt').read_text())")
    Path("pay.txt").write_text("20")
    assert pay_in("stale") == 1 and "rules.py has been edited since" in capsys.readouterr().out
    del sys.modules["rules"], sys.modules["paying"]
    assert pay_in("two") == 20
    agents = [load_agent(run) for run in ("two", "one", "stale")]
    assert [pay_of(agent) for agent in agents] == [20, 1, 1] and pay_in("again") == 20
    del sys.modules["rules"], sys.modules["paying"], gym.registry["Paying-v0"]


@pytest.mark.usefixtures("relayed")
def test_the_manual_s_game_gets_to_a_report_and_its_run_folder_is_enough(hub, capsys):
    Path("corridor.py").write_text(blocks("your-own-environment.md", "python")[0])
    Path("reference.csv").write_text(blocks("your-own-environment.md", "csv")[0])
    Path("ppo.py").write_text(Path(ppo.__file__).read_text())
    for command in "".join(blocks("your-own-environment.md", "sh")).replace("\\\n", "").splitlines():
        brief = command.replace("2e4", "1024").replace("--workers 2", "--workers 2 --no-check --num-seeds 1")
        if brief.startswith("python"):
            said = python(*shlex.split(brief, comments=True)[1:])
            assert not re.search("frame|lives", said)
    assert len(table("scores.csv")) == 2 and {row["aggregate"] for row in table("aggregates.csv")} == {
        "Mean",
        "Median",
        "IQM",
    }
    assert video_frames(next(Path("videos").rglob("*.mp4")))[0]["fps"] == 4

    assert "Overriding" not in python("-c", blocks("your-own-environment.md", "python")[1])
    Path("corridor.py").unlink()
    assert (
        enjoy.enjoy(enjoy.Args(run_dir="runs/corridor", cuda=False)).as_dict() == summary("runs/corridor")["evaluation"]
    )
    python("-m", "cleanrl_utils.huggingface", "runs/corridor")
    ((repo, files),) = hub.repos.items()
    assert "corridor.py" in files and "--script downloaded/ppo.py" in files["README.md"].decode()
    assert "imports a module" in python("-c", f"from cleanrl_utils import load_agent; load_agent({repo!r})", code=1)


def test_the_manual_s_loop_and_exports():
    from onnx.reference import ReferenceEvaluator

    run, names = train("ppo_gym", "runs/cartpole", save_model=True), {}
    exec("".join(blocks("python.md", "python")[:3]), names)
    for page in ("getting-started.md", "../README.md"):
        exec(*blocks(page, "python"), {})
    assert names["done"] and names["agent"].network.input.norm.mean.any()
    obs, network = torch.randn(5, 4), names["agent"].network
    torch.testing.assert_close(torch.export.load("agent.pt2").module()(obs), network(obs))
    for theirs, ours in zip(
        ReferenceEvaluator("agent.onnx").run(None, {"obs": obs.numpy()}), network(obs), strict=True
    ):
        np.testing.assert_allclose(theirs, ours.detach(), atol=1e-6)
    assert names["scores"] and same(dict(network.state_dict()), dict(weights(run)))
    with pytest.raises(UsageError, match="a row per environment"):
        names["agent"].act(np.zeros(4))


def test_the_manual_s_optuna_study_prunes_and_finds_its_best():
    code, names = blocks("python.md", "python")[3].replace("20_000", "512").replace("n_trials=20", "n_trials=6"), {}
    exec(code, names)
    study = names["study"]
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    best = summary(f"runs/tuning/{study.best_trial.number}")
    assert (best["training_return"], best["global_step"]) == (study.best_value, 3 * 512)


def test_the_manual_s_wandb_sweep_as_its_agent_starts_a_run():
    import yaml

    sweep = yaml.safe_load(blocks("python.md", "yaml")[0])
    flags = [f"--{name}={options.get('min') or options['values'][0]}" for name, options in sweep["parameters"].items()]
    fixed = sweep["command"][sweep["command"].index("${program}") + 1 : sweep["command"].index("${args}")]
    python(ROOT / sweep["program"], *fixed, *flags, "--total-timesteps=512", WANDB_RUN_ID="chosen", WANDB_SWEEP_ID="s")
    (run,), (stored,) = Path("runs").iterdir(), Path("wandb").glob("offline-run-*/*.wandb")
    assert json.loads((run / "config.json").read_text())["wandb_id"] == "chosen" and stored.name == "run-chosen.wandb"
    logged = json.loads(python("-m", "wandb", "leet", "summary", stored, fresh=True))
    assert str(summary(run)[sweep["metric"]["name"]]) in json.dumps(logged)


@pytest.mark.quick
def test_train_returns_the_summary_with_the_last_100_episodes_across_a_resume():
    def call(steps):
        return ppo.train(
            small_args("ppo_gym", env_kwargs='{"max_episode_steps": 12}', total_timesteps=steps, run_dir="run")
        )

    assert call(32)["training_return"] is None
    call(1024)
    result = call(1440)
    assert result == call(1440) == summary("run") and len(episodes("run")) > 100
    assert result["training_return"] == pytest.approx(np.mean([score for _, score, _ in episodes("run")[-100:]]))


@pytest.mark.parametrize("algorithm", ["ppo_gym", "rainbow"])
def test_many_calls_leak_nothing(algorithm):
    def held():
        gc.collect()
        tensors = sum(issubclass(type(value), torch.Tensor) for value in gc.get_objects())
        return psutil.Process().num_threads(), threading.active_count(), psutil.Process().num_fds(), tensors

    counts = []
    for call in range(4):
        train(algorithm, f"run{call}", total_timesteps=96)
        counts += [held()] if call in (1, 3) else []
    assert all(after <= before for before, after in zip(*counts, strict=True)), counts

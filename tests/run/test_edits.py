"""An ordinary edit of a script works as in plain PyTorch, or is refused before training."""

import collections
import copy
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from copies import edited, load
from helpers import contents, cue_games, episodes, same, small_args, state, summary, train, weights
from studies import drawn, table
from torch import nn

from cleanrl_utils import enjoy
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.errors import RunError, UsageError
from cleanrl_utils.ring import FrameRing, Ring
from cleanrl_utils.storage import checkpoint

START = "        run.start(total_steps, agent=agent, optimizer=optimizer, reward_scaler=scale_rewards)\n"
STACK = "        env = gym.wrappers.FrameStackObservation(env, 4)"
INVERT = "        env = gym.wrappers.TransformObservation(env, lambda frame: 255 - frame, None)\n"
ENVS = "        envs = run.make_envs()  # this rank's share\n"


def played(run):
    return enjoy.enjoy(enjoy.Args(run_dir=str(run), cuda=False)).returns


def real(obs):
    """The corner of a stack, unless it is the noise on which the policy is tried."""
    return [int(obs[0, 0, 0, 0])] if len(obs[0, 0, 0].unique()) < 5 else []


def test_a_wrapper_in_make_env_is_seen_by_training_and_evaluation(capsys):
    script, corners = edited("dqn", (STACK, INVERT + "...")), set()
    forward = script.QNetwork.forward
    script.QNetwork.forward = lambda self, obs: (corners.update(real(obs)), forward(self, obs))[1]
    script.run(save_model=True, eval_episodes=1, eval_epsilon=1)
    assert "EnvPool cannot follow make_env" in capsys.readouterr().out
    assert corners == {255} and Path("run/my_idea.cleanrl_model").exists()


def test_the_full_action_set_is_trained_and_played():
    game = 'gym.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.0, full_action_space=True, '
    game += 'obs_type="grayscale")'
    stock = "atari.make_game(env_id, protocol.full_action_space, protocol.max_episode_frames, protocol.grey_first)"
    run = edited("dqn", (stock, game)).run(save_model=True, eval_episodes=1, eval_epsilon=1)
    assert len(weights(run)["network.9.bias"]) == 18 and played(run) == summary(run)["evaluation"]["returns"]


REFUSED = {
    "a network that is not given to run.start": ("ppo", START, "        aux = nn.Linear(2, 2)\n...", "`aux` has state"),
    "one that is made after it": ("ppo", START, "...        aux = nn.Linear(2, 2)\n", "`aux` has state"),
    "a lone parameter": ("ppo", START, "        alpha = nn.Parameter(torch.ones(1))\n...", "`alpha` has state"),
    "a scheduler": ("ppo", START, "        decay = torch.optim.lr_scheduler.StepLR(optimizer, 1)\n...", "`decay` has"),
    "running statistics": ("ppo", START, "        rms = gym.wrappers.utils.RunningMeanStd()\n...", "`rms` has state"),
    "a float as a part": ("ppo", "reward_scaler=scale_rewards", "..., best=0.0", "cannot restore best, a float"),
    "a layer added later": ("ppo", START, "        agent.extra = nn.Linear(2, 2)\n...", "changed after make_network"),
    "a wrapper outside make_envs": (
        "ppo",
        ENVS,
        "...        envs = gym.wrappers.vector.TransformAction(envs, lambda actions: 14 - actions)\n",
        "evaluation would play without TransformAction",
    ),
    "no make_policy": ("ppo", "def make_policy(", "def my_policy(", "does not define make_policy"),
    "a missing flag": ("ppo", '    hf_entity: Free[str] = ""\n', "", "Args lacks hf_entity"),
    "memory kept in the network": (
        "ppo",
        "        return self.actor(hidden).log_softmax(1)",
        '        hidden = self.last = hidden + getattr(self, "last", hidden).detach()\n...',
        "carries `last` from one step to the next",
    ),
    "no run.checkpoint": ("dqn", "            run.checkpoint()\n", "", "begin the loop with run.checkpoint"),
    "frames changed after stacking": (
        "dqn",
        "        env.action_space.seed(seed)\n",
        "        env = gym.wrappers.TransformObservation(env, lambda stack: stack[::-1].copy(), None)\n...",
        "before FrameStackObservation",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_edit_that_would_go_wrong_is_refused_with_its_cause(name):
    algorithm, old, new, cause = REFUSED[name]
    with pytest.raises(UsageError, match=cause):
        edited(algorithm, (old, new)).run()
    assert not Path("run/checkpoint").exists()


def test_a_policy_that_fails_does_so_before_training():
    with pytest.raises(TypeError, match="forward"):
        edited("ppo", ("agent(obs)[0].cpu()", "agent(obs, 1)[0].cpu()")).run()
    assert not Path("run").exists()


def test_a_variable_that_is_bound_anew_is_followed():
    hard_update = ("update_target(q_network, target_network, args.tau)", "target_network = deepcopy(q_network)")
    assert same(state(edited("dqn", hard_update).run())["parts"], state(train("dqn", "plain"))["parts"])
    fresh = "        q_network = deepcopy(q_network)\n        nn.init.constant_(q_network.network[9].bias, 7)\n..."
    run = edited("dqn", ("        run.finish()\n", fresh)).run("reset", save_model=True, eval_epsilon=1)
    assert torch.load(run / "my_idea.cleanrl_model")["network.9.bias"].tolist() == [7] * 4


def test_running_statistics_generators_and_deques_survive_a_resume():
    script = edited(
        "ppo",
        ("    return recorded(", "    envs = gym.wrappers.vector.NormalizeReward(envs)\n..."),
        ("reward_scaler=scale_rewards", "..., **parts"),
        ("        run.finish()\n", "        seen.append(envs.return_rms.count)\n..."),
    )
    script.seen, generator = [], torch.Generator().manual_seed(5)
    first = dict(rms=gym.wrappers.utils.RunningMeanStd(), generator=generator, recent=collections.deque([1, 2]))
    first["rms"].update(np.arange(5.0))
    second = dict(rms=gym.wrappers.utils.RunningMeanStd(), generator=torch.Generator(), recent=collections.deque([9]))
    for script.parts, steps in ((first, 96), (second, 128)):
        script.run(total_timesteps=steps)
    assert script.seen == pytest.approx([96, 128], abs=0.01)
    assert vars(second["rms"]) == vars(first["rms"]) and list(second["recent"]) == [1, 2]
    assert torch.equal(second["generator"].get_state(), generator.get_state())


@pytest.mark.parametrize("cleared", [False, True])
def test_frames_that_start_again_are_saved_again(cleared):
    folder, rings = Path("checkpoint"), [FrameRing(8, (1, 1), torch.device("cpu")) for _ in range(3)]
    store = checkpoint.Checkpoint(folder)
    for value, ring in enumerate([rings[0], rings[not cleared]]):
        ring.count = 0
        ring.append(np.full((4, 1, 1), value, np.uint8))
        store.save({"parts": checkpoint.export({"ring": ring})})
    checkpoint.Checkpoint(folder).load(checkpoint.read_state(folder), {"ring": rings[2]})
    assert rings[2].read(0, 4).flatten().tolist() == [1] * 4


def test_a_run_is_not_continued_by_another_script():
    before = contents(edited("ppo", ("-10, 10", "-1, 1")).run())
    with pytest.raises(UsageError, match=r"python run/my_idea\.py --resume run"):
        train("ppo", total_timesteps=128)
    assert contents("run") == before


def test_leaving_out_finish_is_an_error_that_keeps_the_checkpoint():
    with pytest.raises(RunError, match=r"without run\.finish"):
        edited("ppo", ("        run.finish()\n", "")).run()
    assert state("run")["counters"]["global_step"] == 96


def test_a_network_may_keep_its_games_under_any_algorithm_name(monkeypatch):
    keep = ("        channels_last(self)\n", "...        self.env = envs\n")
    script = edited("dqn", keep, ('Run(args, "dqn"', 'Run(args, "ppg"'))
    run, _ = script.run("runs/a", save_model=True, eval_epsilon=1, eval_episodes=1), train("dqn", "runs/b")
    assert same(weights(run), weights("runs/b")) and played(run) == summary(run)["evaluation"]["returns"]
    drawn(monkeypatch, "--score", "evaluation")
    assert [row["game"] for row in table("scores.csv")] == ["breakout"] * 2 and table("scores.csv")[0]["normalized"]


def test_a_flag_marked_free_may_change_on_a_resume_and_another_may_not():
    script = edited("ppo", ("    model_scale: int = 1\n", "    note_every: Free[int] = 1\n    beta: float = 1\n..."))
    script.run()
    with pytest.raises(UsageError, match="--beta 2"):
        script.run(total_timesteps=128, beta=2)
    assert summary(script.run(total_timesteps=128, note_every=5))["global_step"] == 128


def test_a_policy_with_memory_is_evaluated_with_it():
    script, seen = edited("dqn"), collections.defaultdict(list)

    def make_policy(args, network, seeds):
        ages = np.zeros(len(seeds), int)

        def policy(obs, games, firsts):
            ages[games] = np.where(firsts, 0, ages[games] + 1)
            for game in games:
                seen[seeds[game]].append(ages[game])
            return (obs[:, -1, -1, 0] > 0).long()

        return policy

    script.make_policy, script.make_envs = make_policy, cue_games("dqn")
    run = script.run(save_model=True, eval_episodes=20)
    assert summary(run)["evaluation"]["returns"] == [1] * 20
    assert sum(ages[-2:] == [0, 1] for seed, ages in seen.items() if seed > 100) == 20


class Holder:
    def __init__(self, fill):
        rings = {"deep": [Ring(10, np.dtype("i8"))]}
        rings["deep"][0].append(np.arange(13 * fill))
        self.state = {
            "array": np.full(3, fill, np.float16),
            "scalar": np.int32(fill),
            "tree": np.full(4, np.inf),
            "pair": (float(fill), torch.tensor(fill)),
            "recent": collections.deque([fill], maxlen=3),
            "rings": rings,
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_state_comes_back_in_its_own_types():
    folder, holder = Path("checkpoint"), Holder(0)
    checkpoint.Checkpoint(folder).save({"parts": checkpoint.export({"holder": Holder(1)})})
    checkpoint.Checkpoint(folder).load(checkpoint.read_state(folder), {"holder": holder})
    (ring,), expected = holder.state.pop("rings")["deep"], Holder(1).state
    assert ring.read(3, 13).tolist() == list(range(3, 13))
    assert {name: repr(value) for name, value in holder.state.items()} == {
        name: repr(expected[name]) for name in holder.state
    }


def test_infinity_in_a_part_is_a_value_and_a_nan_in_a_tuple_is_divergence():
    script = edited("ppo", ("reward_scaler=scale_rewards", "..., holder=holder"))
    script.holder = Holder(1)
    script.run()
    gae = script.gae
    script.gae = lambda *inputs: (script.holder.state.update(pair=(np.nan, 0)), gae(*inputs))[1]
    with pytest.raises(RunError, match="holder is no longer finite"):
        script.run(total_timesteps=128)


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight + 0.1 * torch.randn_like(self.weight))


LOSSES = {
    "noise": (lambda: Noisy(4, 4), lambda y: y.square().mean()),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), lambda y: y.square().mean()),
    "a sequence": (lambda: nn.GRU(4, 4), lambda y: y[0].square().mean()),
    "a sum": (lambda: nn.Linear(4, 4), lambda y: y.square().sum()),
    "a batch statistic": (lambda: nn.Linear(4, 4), lambda y: (y / y.std()).abs().mean()),
    "a contrast": (lambda: nn.Linear(4, 4), lambda y: (y @ y.T).logsumexp(1).mean()),
    "a mask": (lambda: nn.Linear(4, 4), lambda y: y[y > 0].mean()),
    "a count that is still 0": (lambda: nn.Linear(4, 4), lambda y: y.square().mean() + (y > 99).sum()),
    "a plain mean": (lambda: nn.Linear(4, 4), lambda y: y.square().mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_in_pieces_has_the_gradient_of_the_whole_minibatch(name, capsys):
    torch.manual_seed(0)
    (make, reduce), samples, results = LOSSES[name], torch.randn(100, 4), []
    model = make()
    for wrap in (Accelerator(small_args("ppo")).in_pieces, lambda function: function):
        torch.manual_seed(1)
        twin = copy.deepcopy(model)
        wrap(lambda network, x: {"loss": reduce(network(x))})(twin, samples)["loss"].backward()
        results.append([twin.state_dict(), [p.grad for p in twin.parameters()], torch.rand(1)])
    torch.testing.assert_close(*results)
    assert ("taken whole" in capsys.readouterr().out) == (name != "a plain mean")


CART_POLE = """
from dataclasses import dataclass
import gymnasium as gym, torch
import dqn_atari
from cleanrl_utils import config
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.run import Run

@dataclass
class Args(dqn_atari.Args):
    env_id: str = "CartPole-v1"

def make_envs(args, seeds, video_name=None):
    thunks = [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make(args.env_id))] * len(seeds)
    return gym.vector.SyncVectorEnv(thunks, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)

def make_network(args, envs):
    return torch.nn.Linear(4, 2)

def make_policy(args, network, seeds):
    return lambda obs, games, firsts: network(obs).argmax(1)

def train(args):
    args = config.with_saved_flags(args)
    with Run(args, "still", globals(), Accelerator(args)) as run:
        envs = run.make_envs()
        network = run.make_network(envs)
        run.start(args.total_timesteps, network=network)
        network.load_state_dict({"weight": torch.tensor([[0.0, 0, 0, 0], [0.1, 0.3, 2, 1]]), "bias": torch.zeros(2)})
        envs.reset()
        while run.count.global_step < args.total_timesteps:
            run.checkpoint()
            infos = envs.step(envs.action_space.sample())[-1]
            run.count.global_step += args.num_envs
            run.log_episodes(infos)
        run.finish()
"""


def test_the_contract_is_enough_for_games_of_another_suite():
    Path("pole.py").write_text(CART_POLE)
    script = load("pole.py")
    args = script.Args(total_timesteps=800, run_dir="run", save_model=True, eval_episodes=3, cuda=False)
    script.train(args)
    assert summary("run")["evaluation"]["returns"] == played("run") == [500] * 3
    assert len(episodes("run")) > 10 and all(score == length for _, score, length in episodes("run"))
    before = contents("run")
    script.train(args)  # which has no line about a finished run
    assert contents("run") == before and json.loads(before[Path("run/config.json")])["algorithm"] == "still"

"""Edits that mislead a package which guesses. Each trains as written, or is named."""

import dataclasses
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from copies import edited
from helpers import EVERY_SCRIPT, SCRIPTS, cue_games, same, state, summary, train, weights

from benchmarks import pretend_gpu
from cleanrl_utils import cli, enjoy
from cleanrl_utils.enjoy import inspector
from cleanrl_utils.envs import atari
from cleanrl_utils.errors import UsageError

NOOP = "        if atari.has_noop(env):\n"
FORWARD = "    def forward(self, obs: Tensor) -> Tensor:\n"
VALUES = "        return self.network(obs.to(torch.float32, memory_format=torch.channels_last, copy=True).div_(255))\n"
LAYOUT = "        channels_last(self)\n"
START = """        run.start(
            args.total_timesteps, q_network=q_network, target_network=target_network, optimizer=optimizer, replay=replay
        )
"""


def toy(*edits, algorithm="dqn"):
    script = edited(algorithm, *edits)
    script.make_envs = cue_games(algorithm)
    return script


@pytest.mark.parametrize(
    ("old", "new", "is_pool"),
    [
        (NOOP, "        # Only a comment.\n...", True),
        (NOOP, "        env = gym.wrappers.TransformReward(env, abs) if 0 < idx < 2 else env\n...", False),
        (NOOP, "        env.unwrapped._action_set = env.unwrapped._action_set[:3]\n...", False),
        (NOOP, '        env.unwrapped.ale.setFloat("repeat_action_probability", 0.5)\n...', False),
        (NOOP, "        env.unwrapped.ale.setDifficulty(1)\n...", False),
        ("    def thunk()", "    protocol = protocol._replace(clip_rewards=idx != 1)\n\n...", False),
        ("make_env(args.env_id, seed,", 'make_env("ALE/Breakout-v5" if i == 1 else args.env_id, seed,', False),
    ],
)
def test_envpool_stands_in_for_no_edit_of_make_env(old, new, is_pool):
    script = edited("dqn", (old, new))
    envs = script.make_envs(script.Args(), [1, 2, 3])
    assert type(envs) is (atari.AtariPool if is_pool else gym.vector.SyncVectorEnv)


@pytest.mark.parametrize("holder", ["variable", "namespace"])
def test_a_part_that_is_bound_anew_is_followed_when_a_helper_starts_the_run(holder):
    helper = "def begin(run, **parts):\n    run.start(run.args.total_timesteps, **parts)\n\n\n..."
    call = (
        "        begin(run, q_network=q_network, target_network=target_network, optimizer=optimizer, replay=replay)\n"
    )
    update = "target_network = deepcopy(q_network)"
    edits = []
    if holder == "namespace":
        call += (
            "        held = __import__('types').SimpleNamespace(target=target_network)\n        del target_network\n"
        )
        update = "held.target = deepcopy(q_network)"
        edits = [("loss_function(q_network, target_network,", "loss_function(q_network, held.target,")]
    edits += [("def train(", helper), (START, call), ("update_target(q_network, target_network, args.tau)", update)]
    assert same(state(toy(*edits).run())["parts"], state(toy().run("plain"))["parts"])


def test_a_plain_attribute_of_a_part_comes_back():
    count = (
        "            run.log_episodes(infos)\n",
        "...            replay.seen += 1\n            q_network.seen += 1\n",
    )
    script = toy((START, "        replay.seen = q_network.seen = 0\n..."), count)
    script.run()
    saved = state(script.run(total_timesteps=200))
    assert saved["parts"]["replay"]["seen"] == saved["numbers"]["q_network.seen"] == 100


@pytest.mark.parametrize("size", [2, 3, 7, 31])
def test_noise_of_any_size_in_a_buffer_is_no_memory(size):
    buffer = (LAYOUT, f'...        self.register_buffer("noise", torch.zeros({size}))\n')
    noisy = (VALUES, "        obs = obs + self.noise.sum()\n        self.noise.normal_()\n...")
    assert summary(toy(buffer, noisy).run(total_timesteps=88))["gradient_steps"] == 2


@pytest.mark.parametrize(("use", "is_memory"), [("obs", False), ("obs - getattr(self, 'kept', obs)", True)])
def test_a_kept_tensor_is_a_memory_only_if_the_next_step_depends_on_it(use, is_memory):
    script = toy((VALUES, f"        obs, self.kept = {use}, obs.clone()\n..."))
    if is_memory:
        with pytest.raises(UsageError, match="carries `kept`"):
            script.run()
    else:
        assert summary(script.run(total_timesteps=88))["gradient_steps"] == 2


@pytest.mark.parametrize("name", ["return_hidden", "state"])
def test_a_parameter_s_name_does_not_make_a_network_recurrent(name):
    script = toy((FORWARD, f"    def forward(self, obs, {name}=None):\n"))
    assert same(weights(script.run(total_timesteps=88)), weights(toy().run("plain", total_timesteps=88)))


def test_a_memory_that_the_policy_never_passes_is_refused_under_any_name():
    optional = ("firsts: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:", "firsts, z=None):")
    fresh = ("        by_game = ", "        memory = torch.zeros(len(obs), 2, 16) if z is None else z\n...")
    forgetful = (".to(obs.device), memory[games])", ")")
    with pytest.raises(UsageError, match="never passes `z`"):
        toy(optional, fresh, forgetful, algorithm="ppo_lstm").run()


@EVERY_SCRIPT
def test_capture_is_optional_on_a_gpu_too(algorithm):
    source = Path(SCRIPTS[algorithm].__file__).read_text()
    runs = []
    for name, text in {"with": source, "without": source.replace("        @accelerator.capture\n", "")}.items():
        script = edited(algorithm, source=text)
        script.make_envs = cue_games(algorithm)
        with pretend_gpu.pretending():
            runs.append(weights(script.run(name, cuda=True, total_timesteps=96)))
    assert same(*runs)


def test_a_flag_that_only_sets_the_first_weights_does_not_stop_a_model_from_loading(monkeypatch):
    monkeypatch.setattr(SCRIPTS["pqn"], "make_envs", cue_games("pqn"))
    flags = dict(total_timesteps=16, model_scale=0.25)
    source = train("pqn", "source", **flags, head_gain=0.05)
    tuned = train("pqn", **flags, load_model="source", learning_rate=1e-30)
    torch.testing.assert_close(weights(tuned), weights(source), atol=1e-20, rtol=0)


@pytest.mark.parametrize(("words", "widths"), [("--widths 1 2", (1, 2)), ("--widths None", None), ("", None)])
def test_an_optional_tuple_takes_several_values(words, widths):
    @dataclasses.dataclass
    class Args:
        widths: tuple[int, ...] | None = None

    assert cli.parse(Args, words.split()).widths == widths


def test_a_script_says_what_to_show_of_actions_and_atoms(monkeypatch):
    shown = []
    monkeypatch.setattr(inspector, "draw", lambda moment, *titles: shown.append(moment) or moment.screen)
    edits = [("self.expected(self.logits(obs))", "self.logits(obs)")]
    edits += [("        q_values = q_network(obs)\n", "        q_values = q_network.expected(q_network(obs))\n")]
    edits += [("explore(q_network, obs).argmax(1)", "q_network.expected(explore(q_network, obs)).argmax(1)")]
    edits += [("def make_policy(", "def show_outputs(network, logits):\n    return network.expected(logits)\n\n\n...")]
    edited("rainbow", *edits).run(total_timesteps=2, max_episode_frames=70, noisy=False, eval_epsilon=0)
    enjoy.enjoy(enjoy.Args(run_dir="run", inspect=True, eval_episodes=1, cuda=False))
    assert len(shown) == 8 and all(moment.numbers.shape == (4,) for moment in shown)
    assert [moment.numbers.argmax() for moment in shown] == [moment.action for moment in shown]

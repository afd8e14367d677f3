"""`ppo.py` on the environments that people really write, and a trained agent on the user's own copy of one."""

import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs
import pytest
import torch
from copies import edited
from helpers import episodes, same, scalars, state, summary, train, video_frames, weights

import ppo
from cleanrl_utils import cli, enjoy, load_agent, status
from cleanrl_utils.envs import actions, ids, observations
from cleanrl_utils.errors import RunError, UsageError
from cleanrl_utils.layers import RunningNorm
from cleanrl_utils.report.__main__ import main as report

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::UserWarning")]
LEARNING = dict(num_envs=8, update_epochs=2, learning_rate=3e-3, save_model=True, eval_episodes=32)


def on(name, run_dir="run", kwargs=None, **flags):
    return train("ppo_gym", run_dir, env_id=f"{name}-v0", env_kwargs=json.dumps(kwargs or {}), **flags)


def score(run):
    return summary(run)["evaluation"]["mean_return"]


def test_a_reused_observation_buffer_learns_as_copies_do():
    reused, copied = (on("Pit", f"{copy}", {"copy": copy}, **LEARNING, total_timesteps=768) for copy in (False, True))
    assert same(weights(reused), weights(copied))
    assert load_agent(reused, eval_deterministic=True).evaluate(2)["mean_return"] == 1.5


def test_very_small_returns_are_stored_and_shown(capsys):
    run = on("Crumb", total_timesteps=64, eval_every=32, save_model=True)
    said = capsys.readouterr().out
    assert {score for _, score, _ in episodes(run)} == {2.5e-8}
    assert {row.split(",")[2] for row in Path(run, "evaluations.csv").read_text().splitlines()[1:]} == {"2.5e-08"}
    assert "left, return 2.5e-08" in said and "mean return 2.5e-08 +/- " in said
    on("Crumb", total_timesteps=128, eval_every=32, save_model=True)
    assert not Path(run, "earlier", "evaluations.csv").exists()
    status.main([str(run)])
    assert "2.5e-08" in capsys.readouterr().out
    report([str(run), "--out", "report"])
    assert "2.5e-08 (n=1)" in Path("report/report.md").read_text()


@pytest.mark.parametrize(
    ("name", "kwargs", "channels"),
    [
        ("Side", {}, 1),
        ("Side", {"high": 255}, 1),  # whose bounds are far too wide
        ("Side", {"dtype": "float32", "shape": [4, 4, 5], "low": -2000, "high": 2000, "dark": -900, "lit": 900}, 5),
        ("Stacked", {"shape": [6, 6, 3], "high": 255, "dark": 128, "lit": 255}, 6),
        ("Side", {"shape": [2, 2], "swap": True}, 1),
    ],
)
def test_it_learns_from_images_of_any_bounds_stacked_or_in_a_dict(name, kwargs, channels):
    steps, rate = (1536, 2e-3) if "swap" in kwargs else (512, 1e-3)
    run = on(name, kwargs=kwargs, **LEARNING | {"learning_rate": rate}, total_timesteps=steps, eval_deterministic=True)
    assert score(run) == 1 and weights(run)["network.0.weight"].shape[1] == channels


def test_an_image_is_scaled_by_its_bounds_unless_the_run_is_from_before_that():
    board, colours = gym.spaces.Box(0, 1, (6, 6), np.uint8), gym.spaces.Box(-2, 2, (2, 5, 5, 3))
    assert observations.inputs(board)[0](torch.ones(1, 6, 6)).unique() == 1
    assert observations.inputs(board, detect_images=False)[0](torch.ones(1, 6, 6)).unique() == 1 / 255
    frames = torch.rand(4, 2, 5, 5, 3)
    expected = torch.cat([frames[:, 0], frames[:, 1]], 3).permute(0, 3, 1, 2) / 4 + 0.5
    torch.testing.assert_close(observations.inputs(colours)[0](frames), expected)
    assert torch.equal(observations.inputs(colours, detect_images=False)[0](frames), frames.flatten(1))


@pytest.mark.parametrize("via", ["info", "method", "obs"])
def test_a_mask_holds_in_training_evaluation_and_python(via):
    run = on("Jobs", kwargs={"via": via}, save_model=True)  # an illegal action would raise
    agent, env = load_agent(run), gym.make("Jobs-v0", via=via)
    (obs, info), taken = env.reset(seed=0), []
    for _ in range(4):
        mask = env.unwrapped.action_masks() if via == "method" else info.get("action_mask")
        taken.append(agent.action(obs, action_mask=mask))
        obs, _, _, _, info = env.step(taken[-1])
    assert sorted(taken) == [1, 2, 3, 4]
    with pytest.raises(
        UsageError, match="given an observation with no key" if via == "obs" else "trained with action masks"
    ):
        agent.action({} if via == "obs" else obs)
    envs = agent.make_envs([1, 2])
    obs = envs.reset()[0]
    for _ in range(9):
        obs = envs.step(agent.act(obs))[0]
    entropies = [value for _, value in scalars(run)["losses/entropy"]]
    assert np.mean(entropies) == pytest.approx(math.log(24) / 4, abs=0.15)  # of 4, 3, 2 and 1 legal actions


def test_large_numbers_and_illegal_actions_are_learned_at_the_default_normalisation():
    run = on("Jobs", **LEARNING, total_timesteps=3072, eval_deterministic=True)
    assert score(run) > -2750  # the best order costs 2,600, and a random one 3,750
    rates = [value for _, value in scalars(run)["charts/success_rate"]]
    assert rates[0] < 0.5 < rates[-1] and {value for _, value, _ in episodes(run)} <= {*range(-4900, -2599, 100)}
    with pytest.raises(RunError, match="that job is done"):
        on("Jobs", "unmasked", action_masks=False)


def test_masks_of_several_choices_in_each_layout():
    choices = actions.Choices(gym.spaces.MultiDiscrete([3, 2]))
    for mask in ([1, 0, 1, 0, 1], (np.int8([1, 0, 1]), np.int8([0, 1])), np.array([1, 0, 1, 0, 1], bool)):
        assert (~choices.illegal(mask)).tolist() == [[True, False, True], [False, True, False]]
    with pytest.raises(ValueError, match="no legal action"):
        choices.illegal([1, 1, 1, 0, 0])


def test_the_loss_of_several_masked_choices_equals_torch_s_distributions():
    torch.manual_seed(0)
    envs = ppo.make_envs(ppo.Args(), [1])
    envs.single_action_space = gym.spaces.MultiDiscrete([3, 2])
    agent, obs = ppo.Agent(envs), torch.randn(5, 4)
    torch.nn.init.normal_(agent.actor[4].weight)
    masks, taken = torch.ones(5, 2, 3, dtype=torch.bool), torch.tensor([[0, 1], [2, 0], [0, 0], [2, 1], [0, 1]])
    masks[:, 0, 1] = False
    logits = agent.actor(obs)
    first, second = (torch.distributions.Categorical(logits=logits[:, places]) for places in ([0, 2], [3, 4]))
    old = first.log_prob(taken[:, 0] // 2) + second.log_prob(taken[:, 1]) - 0.1
    batch = ppo.Batch(obs, masks, taken, old, *torch.ones(3, 5))
    stats = ppo.ppo_loss(agent, batch, torch.tensor(0.2), ppo.Args())
    torch.testing.assert_close(stats["entropy"], (first.entropy() + second.entropy()).mean())
    assert stats["policy_loss"].item() == pytest.approx(-math.exp(0.1), rel=1e-5)
    stats["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in agent.parameters())


def test_a_mask_of_minus_infinity_that_is_added_by_hand_does_not_diverge():
    run = edited("ppo_gym", ("self.actor(hidden)", "... + torch.tensor([-math.inf, 0])")).run()
    assert {value for _, value in scalars(run)["losses/entropy"]} == {0}
    assert {length for _, _, length in episodes(run)} <= {8, 9, 10, 11}  # as when the cart is only pushed right


@pytest.mark.parametrize("number", range(16))
def test_random_spaces_train_and_give_members_of_the_action_space(number):
    run = on("Drawn", kwargs={"number": number}, total_timesteps=32, save_model=True)
    agent, env = load_agent(run), odd_envs.Drawn(number)
    assert score(run) == 3 and agent.action(env.reset()[0]) in env.action_space
    counts = {int(value) for name, value in weights(run).items() if name.endswith("norm.count")}
    assert counts == {32}


@pytest.mark.parametrize("kind", ["counter", "kept", "none", "ragged", "array", "int8", None])
def test_any_info_and_any_reward_of_one_number_train(kind):
    run = on("Odd", kwargs={"kind": kind}, save_model=True) if kind else on("Counted", save_model=True)
    assert {length for _, _, length in episodes(run)} == {5} and len(episodes(run)) == 16
    assert {value for _, value, _ in episodes(run)} <= ({500} if kind == "int8" else {0, 1, 2, 3, 4, 5})


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("Odd", {"kind": "floats in uint8"}, "float32 value 0.5 where its space holds uint8"),
        ("Odd", {"kind": "nan"}, "observation with NaN"),
        ("Odd", {"kind": "infinity"}, "observation with infinity"),
        ("Odd", {"kind": "shape"}, r"shape \(3,\) where its space has \(2,\)"),
        ("Odd", {"kind": "outside"}, r"-1, which is outside Discrete\(2\)"),
        ("Odd", {"kind": "nan reward"}, "reward that is not finite"),
        ("Odd", {"kind": "two rewards"}, "not one number"),
        ("Odd", {"kind": "words"}, "'order' in a Words space.*--ignore-obs order"),
        ("Jobs", {"via": "empty"}, "no legal action"),
        ("Jobs", {"via": "indices"}, "a 0 or 1 is needed"),
        ("Jobs", {"via": "additive"}, "a 0 or 1 is needed|no legal action"),
    ],
)
def test_what_breaks_the_spaces_is_one_line_that_names_the_environment(name, kwargs, cause, capsys):
    with pytest.raises((RunError, UsageError), match=f"{name}-v0.*({cause})") as caught:
        on(name, kwargs=kwargs)
    assert "\n" not in str(caught.value) and "Traceback" not in capsys.readouterr().err


def test_a_key_of_the_observation_can_be_left_out():
    run = on("Odd", kwargs={"kind": "words"}, ignore_obs="order")
    assert weights(run)["input.norm.mean"].tolist() == [0.5, 0.5]
    assert load_agent(run).action({"place": np.ones(2), "order": "go"}) in (0, 1)
    with pytest.raises(UsageError, match="which has: place, order"):
        on("Odd", "other", {"kind": "words"}, ignore_obs="odrer")


def test_an_id_that_is_also_an_atari_title_is_gymnasium_s():
    assert {value for _, value, _ in episodes(train("ppo_gym", env_id="Blackjack-v1"))} <= {-1, 0, 1}
    suites = [ids.identify(name)[0] for name in ("Tetris-v0", "Pong-v1", "Pong-v0", "Pong-v5", "ALE/Blackjack-v5")]
    assert suites == [ids.OTHER, ids.OTHER, ids.ATARI, ids.ATARI, ids.ATARI]


def test_rendering_is_asked_for_only_by_a_video(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert ppo.make_envs(ppo.Args(), [1]).render_mode is None
    run = on("LongPole")
    played = enjoy.enjoy(enjoy.Args(run_dir=str(run), capture_video=True, eval_episodes=1, cuda=False))
    assert len(video_frames(next(Path("videos").rglob("*.mp4")))[1]) == played.lengths[0]


def test_an_environment_that_can_be_open_only_once_trains_saves_and_is_evaluated():
    run = on("Rig", num_envs=1, save_model=True, eval_episodes=3)
    assert summary(run)["evaluation"]["lengths"] == load_agent(run).evaluate()["lengths"] == [5, 5, 5]


@pytest.mark.parametrize("kind", ["float", "float bytes", "int64", "rgba"])
def test_a_frame_of_any_type_is_recorded_in_its_colours(kind):
    on("Odd", kwargs={"kind": kind}, capture_video=True, total_timesteps=16, num_envs=2)
    meta, frames = video_frames(next(Path("videos").rglob("episode-0.mp4")))
    assert (meta["fps"], len(frames)) == (5, 5) and np.abs(np.array(frames) - np.array([255, 128, 0])).max() < 4


def test_the_statistics_are_those_of_all_that_was_seen():
    norm, batches = RunningNorm(3, 1), [1000 + 50 * torch.randn(size, 3, 4) for size in (1, 7, 20)]
    for batch in batches:
        norm.update(batch)
    seen = torch.cat(batches).transpose(0, 1).flatten(1)
    torch.testing.assert_close((norm.mean[:, 0], norm.std[:, 0]), (seen.mean(1), seen.std(1, correction=0)))
    assert norm(torch.tensor([[[1e9], [-1e9], [float(norm.mean[2])]]])).flatten().tolist() == [10, -10, 0]


@pytest.mark.parametrize("algorithm", ["ppo_gym", "ppo_continuous"])
def test_the_loss_sees_the_policy_that_acted_and_evaluation_moves_no_statistics(algorithm):
    flags = dict(num_minibatches=1, learning_rate=0.01)
    run = train(algorithm, **flags, eval_every=32)
    assert max(abs(value) for _, value in scalars(run)["losses/old_approx_kl"]) < 1e-6
    assert same(state(run)["parts"], state(train(algorithm, "unwatched", **flags))["parts"])


def test_an_agent_acts_through_the_script_s_wrappers_or_says_that_it_cannot():
    flip = "    return gym.wrappers.TransformObservation(env, lambda obs: -obs, None)\n"
    agent = load_agent(edited("ppo_gym", ("    return env\n", flip)).run(learning_rate=0.01))
    obs = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    expected = agent.network(torch.from_numpy(-obs))[0].argmax(1).tolist()
    assert [agent.action(one, deterministic=True) for one in obs] == expected and len(set(expected)) == 2
    stack = "    return gym.wrappers.FrameStackObservation(env, 2)\n"
    with pytest.raises(UsageError, match="FrameStackObservation cannot be applied"):
        load_agent(edited("ppo_gym", ("    return env\n", stack)).run("stacked")).action(obs[0])


def test_a_finished_run_says_that_the_code_has_been_edited_since(capsys):
    for edits in ([], [], [("def main()", "X = 1\n...")]):
        edited("ppo_gym", *edits).run(total_timesteps=32)
        assert ("have been edited since" in capsys.readouterr().out) == bool(edits)


def test_evaluate_gives_what_enjoy_writes():
    run, words = train("ppo_gym"), "--run-dir run --json out.json --eval-episodes 3 --seed 5 --eval-deterministic"
    enjoy.enjoy(cli.parse(enjoy.Args, [*words.split(), "--env-kwargs", '{"max_episode_steps": 7}']))
    agent = load_agent(run, eval_deterministic=True, env_kwargs='{"max_episode_steps": 7}')
    assert agent.evaluate(episodes=3, seed=5) == json.loads(Path("out.json").read_text())
    assert agent.evaluate(episodes=3, seed=5)["returns"] == [7, 7, 7] != load_agent(run).evaluate(3, 5)["returns"]

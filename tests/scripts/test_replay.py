"""The compact replay buffer against one that stores every stack whole."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import vector

from cleanrl_utils.storage import checkpoint
from cleanrl_utils.storage.checkpoint import Checkpoint
from dqn_atari import Args, ReplayBuffer

pytestmark = pytest.mark.quick
CPU = torch.device("cpu")


class RandomGame(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (2, 3), np.uint8)
    action_space = gym.spaces.Discrete(18)

    def __init__(self, rng, ending):
        self.rng, self.ending = rng, ending

    def frame(self):
        return self.rng.integers(256, size=(2, 3), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.frame(), {}

    def step(self, action):
        terminated, truncated = self.rng.random(2) < self.ending
        return self.frame(), float(self.rng.integers(-1, 2)), terminated, truncated, {}


class CountingGame(RandomGame):
    """Frame t is filled with t, and the game is cut at step 5."""

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 3), np.uint8), {}

    def step(self, action):
        self.t += 1
        return np.full((2, 3), self.t, np.uint8), 1.0, False, self.t == 5, {}


def stacked(game, count):
    return vector([lambda: gym.wrappers.FrameStackObservation(game(), 4)] * count)


def naive_transition(history, row, env, n_step, gamma):
    first, total = history[row][env], 0.0
    for k in range(n_step):
        step = history[row + k][env]
        total += gamma**k * step["reward"]
        if step["terminal"] or step["breaks"]:
            break
    return first["obs"], first["action"], total, 0 if step["terminal"] else gamma ** (k + 1), step["next_obs"]


def check_against_naive(seed, device):
    """Random sizes, lives, time limits, wraps, and resumes through a real checkpoint."""
    rng = np.random.default_rng(seed)
    count, n_step = int(rng.integers(1, 5)), int(rng.integers(1, 5))
    args = Args(num_envs=count, n_step=n_step, gamma=0.9, buffer_size=count * n_step + int(rng.integers(60)))
    ending = rng.choice([0, 0.05, 0.3, 1], size=2)
    envs = stacked(lambda: RandomGame(rng, ending), count)
    replay, store, history = ReplayBuffer(args, (4, 2, 3), device), Checkpoint(Path(f"saved{seed}")), []
    obs, _ = envs.reset()
    replay.begin(obs)
    for row in range(70):
        actions = rng.integers(18, size=count)
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        replay.add(actions, rewards, terminations, truncations, next_obs, infos)
        resumes = rng.random() < 0.04
        history.append(
            [
                {"obs": obs[i], "action": actions[i], "reward": rewards[i], "terminal": terminations[i]}
                | {"breaks": truncations[i] or resumes}
                | {"next_obs": infos["final_obs"][i] if terminations[i] or truncations[i] else next_obs[i]}
                for i in range(count)
            ]
        )
        obs = next_obs
        if resumes:
            store.save({"parts": checkpoint.export({"replay": replay})})
            replay, store = ReplayBuffer(args, (4, 2, 3), device), Checkpoint(store.folder)
            store.load(checkpoint.read_state(store.folder), {"replay": replay})
            obs, _ = envs.reset()
            replay.begin(obs)

        most = (min(row + 1, args.buffer_size // count) - (n_step - 1)) * count
        assert len(replay) <= max(0, most) and (len(replay) > 0) == (row >= n_step - 1)
        if not any(step["breaks"] for steps in history for step in steps):
            assert len(replay) == max(0, most)
        if len(replay):
            ids = replay.oldest + np.arange(len(replay))
            batch = [tensor.cpu().numpy() for tensor in replay.get(ids)]
            for i, *sample in zip(ids, *batch, strict=True):
                expected = naive_transition(history, i // count, i % count, n_step, 0.9)
                assert np.array_equal(sample[0], expected[0]) and sample[1] == expected[1]
                assert abs(sample[2] - expected[2]) < 1e-5 and abs(sample[3] - expected[3]) < 1e-6
                assert expected[3] == 0 or np.array_equal(sample[4], expected[4])


@pytest.mark.parametrize("seed", range(40))
def test_matches_a_naive_buffer(seed, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHUNK_ITEMS", 16)
    check_against_naive(seed, CPU)


def play_counting_game(steps, **flags):
    envs = stacked(lambda: CountingGame(None, None), 1)
    replay = ReplayBuffer(Args(num_envs=1, gamma=0.5, buffer_size=12, **flags), (4, 2, 3), CPU)
    replay.begin(envs.reset()[0])
    for _ in range(steps):
        obs, *outcome, infos = envs.step([0])
        replay.add([0], *outcome, obs, infos)
    return replay


@pytest.mark.parametrize("steps", [5, 50])
def test_time_limit_keeps_its_last_frame_and_bootstraps(steps):
    batch = play_counting_game(steps).get(np.array([steps - 1]))
    assert batch.obs[0, :, 0, 0].tolist() == [1, 2, 3, 4]
    assert batch.next_obs[0, :, 0, 0].tolist() == [2, 3, 4, 5]
    assert batch.discounts.tolist() == [0.5]


def test_n_step_returns_by_hand():
    batch = play_counting_game(52, n_step=3).get(np.arange(45, 50))
    assert batch.rewards.tolist() == [1.75, 1.75, 1.75, 1.5, 1]
    assert batch.discounts.tolist() == [0.125, 0.125, 0.125, 0.25, 0.5]
    assert batch.next_obs[:, -1, 0, 0].tolist() == [3, 4, 5, 5, 5]


def test_sampling_is_uniform():
    np.random.seed(0)
    replay = play_counting_game(4)
    counts = np.bincount(replay.sample(4000).obs[:, -1, 0, 0])
    assert len(counts) == 4 and np.allclose(counts, 1000, atol=100)


def test_a_transition_takes_at_most_7200_bytes():
    replay = ReplayBuffer(Args(buffer_size=10_000), (4, 84, 84), CPU)
    assert 84 * 84 < (replay.frames.data.nbytes + replay.steps.data.nbytes) / 10_000 <= 7200

"""Drawing by priority: the ring against a plain cumulative sum, and Rainbow's replay against a naive one."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from test_replay import RandomGame, naive_transition, stacked

import dqn_atari
from cleanrl_utils import priorities
from cleanrl_utils.errors import Diverged, RunError
from cleanrl_utils.priorities import PriorityRing
from cleanrl_utils.ring import Ring
from cleanrl_utils.storage import checkpoint
from cleanrl_utils.storage.checkpoint import Checkpoint
from rainbow_atari import Args, ReplayBuffer

pytestmark = pytest.mark.quick
CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(10))
def test_draws_equal_those_of_a_plain_cumulative_sum(seed):
    rng = np.random.default_rng(seed)
    ring, known = PriorityRing(int(rng.integers(1, 1500))), []
    for _ in range(12):
        new = [1, *rng.integers(4, size=rng.integers(min(ring.capacity, 400)))]
        ring.append(np.array(new))
        known += new
        changed = rng.integers(ring.oldest, ring.count, 20)
        ring[changed] = changed % 7 + 1
        for i in changed:
            known[i] = i % 7 + 1
        by_slot = sorted(range(ring.oldest, ring.count), key=lambda i: i % ring.capacity)
        tickets = np.repeat(by_slot, [known[i] for i in by_slot])
        np.random.seed(seed)
        points = (np.arange(32) + np.random.random((3, 32))) / 32 * len(tickets)
        np.random.seed(seed)
        assert np.array_equal(ring.draw((3, 32)), tickets[points.astype(int)])


@pytest.mark.parametrize("offset", [0, 1 - 2**-53])
def test_rounding_never_reaches_a_priority_of_zero(offset, monkeypatch):
    monkeypatch.setattr(np.random, "random", lambda size: np.full(size, offset))
    rng = np.random.default_rng(0)
    for _ in range(100):
        ring = PriorityRing(1000)
        ring.append(10.0 ** rng.uniform(-12, 12, 900) * (rng.random(900) < 0.02))
        assert ring[ring.draw(7)].all()


def test_what_would_skew_the_draws_is_refused():
    ring = PriorityRing(4)
    with pytest.raises(RunError, match="add up to 0"):
        ring.draw(1)
    ids = ring.append(np.ones(2))
    for value, error in ((np.nan, Diverged), (np.inf, Diverged), (-1, ValueError)):
        with pytest.raises(error):
            ring[ids] = np.array([2, value])
    for wrong in (ids > 0, -1, 2):
        with pytest.raises(IndexError, match="holds the ids 0 to 1"):
            ring[wrong] = 5
    twin = copy.deepcopy(ring)
    twin[0] = 0
    assert twin[ids].tolist() == [0, 1] and set(twin.draw(9)) == {1}
    with pytest.raises(ValueError, match="read-only"):
        ring.data[0] = 5
    assert ring[ids].tolist() == [1, 1]


@pytest.mark.parametrize("seed", range(25))
def test_replay_draws_weighs_and_sums_as_a_naive_one(seed, monkeypatch):
    """Random sizes, lives, time limits, wraps, and resumes through a real checkpoint."""
    monkeypatch.setattr(checkpoint, "CHUNK_ITEMS", 16)
    monkeypatch.setattr(priorities, "_BLOCK", 8)
    rng = np.random.default_rng(seed)
    np.random.seed(seed)
    count, n_step, alpha, beta = int(rng.integers(1, 4)), int(rng.integers(1, 6)), seed % 3 / 2, rng.random()
    args = Args(num_envs=count, n_step=n_step, gamma=0.9, buffer_size=count * n_step + int(rng.integers(40)))
    args.prioritized_replay_alpha, args.prioritized_replay_eps = alpha, 0.1
    ending = rng.choice([0, 0.05, 0.3, 1], size=2)
    envs = stacked(lambda: RandomGame(rng, ending), count)
    replay, store = ReplayBuffer(args, (4, 2, 3), CPU), Checkpoint(Path("saved"))
    plain = dqn_atari.ReplayBuffer(args, (4, 2, 3), CPU)  # says which transitions there are
    history, known, largest, drawn = [], {}, 1.0, None
    obs, _ = envs.reset()
    replay.begin(obs), plain.begin(obs)
    for _ in range(50):
        actions = rng.integers(18, size=count)
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        for buffer in (replay, plain):
            buffer.add(actions, rewards, terminations, truncations, next_obs, infos)
        known = {i: known.get(i, largest) for i in range(plain.oldest, plain.oldest + len(plain))}
        if drawn is not None:  # as in training, a step after they were drawn, when some are gone
            losses = rng.exponential(3, len(drawn))
            replay.prioritize(drawn, losses)
            known |= {i: (loss + 0.1) ** alpha for i, loss in zip(drawn, losses, strict=True) if i in known}
            largest = max(largest, (losses.max() + 0.1) ** alpha)
        resumes = rng.random() < 0.08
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
            replay, store = ReplayBuffer(args, (4, 2, 3), CPU), Checkpoint(store.folder)
            store.load(checkpoint.read_state(store.folder), {"replay": replay})
            obs, _ = envs.reset()
            replay.begin(obs), plain.begin(obs)
            known = {i: priority for i, priority in known.items() if i >= plain.oldest}
        assert len(replay) == len(known)
        if not known:
            continue

        # One draw from each slice keeps every count within 2 of its expectation.
        chances = {i: priority / sum(known.values()) for i, priority in known.items()}
        many = replay.priorities.draw(2000)
        assert set(many) <= known.keys() and all(abs((many == i).sum() - 2000 * chances[i]) < 2 for i in known)

        ids, batches = replay.sample((2, 4), beta)
        weights = np.array([[(len(known) * chances[i]) ** -beta for i in batch] for batch in ids])
        np.testing.assert_allclose(batches.weights, weights / weights.max(1, keepdims=True), 1e-5)
        for i, *sample in zip(ids.flat, *(tensor.flatten(0, 1).numpy() for tensor in batches), strict=True):
            expected = naive_transition(history, i // count, i % count, n_step, 0.9)
            assert np.array_equal(sample[0], expected[0]) and sample[1] == expected[1]
            assert abs(sample[2] - expected[2]) < 1e-5 and abs(sample[3] - expected[3]) < 1e-6
            assert expected[3] == 0 or np.array_equal(sample[4], expected[4])
        drawn = np.unique(ids)


def held_bytes(replay):
    rings = [part for part in vars(replay).values() if isinstance(part, Ring)]
    arrays = [value for ring in rings for value in vars(ring).values() if hasattr(value, "nbytes")]
    return sum(array.nbytes for array in arrays if getattr(array, "base", None) is None)


def test_a_transition_takes_8_bytes_more_than_dqn_s():
    ours, plain = (kind(Args(buffer_size=10**6), (4, 1, 1), CPU) for kind in (ReplayBuffer, dqn_atari.ReplayBuffer))
    assert 8e6 <= held_bytes(ours) - held_bytes(plain) < 8.1e6

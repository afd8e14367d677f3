"""The two Atari back ends, held against each other on the real games."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import vector

import dqn_atari
from cleanrl_utils.envs import atari, finished_episodes
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import UsageError


@pytest.fixture
def twins(monkeypatch):
    """One game on each back end. A single no-op removes the only randomness."""

    def make(env_id, max_steps=atari.MAX_STEPS):
        monkeypatch.setattr(atari, "NOOP_MAX", 1)
        monkeypatch.setattr(atari, "MAX_STEPS", max_steps)
        pool = atari.AtariPool(env_id, [0], noop_max=1, max_steps=max_steps)
        return pool, vector([dqn_atari.make_env(env_id, 0, 0, False, "")])

    return make


def emulator(envs):
    return envs.envs[0].unwrapped.ale


def distance(a, b):
    return np.abs(np.asarray(a, float) - b).mean()


@pytest.mark.parametrize(("env_id", "lives"), [("Breakout", 5), ("SpaceInvaders", 3), ("MsPacman", 3)])
def test_back_ends_agree_on_frames_lives_and_scores(twins, env_id, lives):
    pool, wrapped = twins(env_id)
    (obs, infos), (expected, _) = pool.reset(), wrapped.reset()
    assert obs.shape == expected.shape == (1, 4, 84, 84) and obs.dtype == expected.dtype == np.uint8
    assert infos["lives"][0] == emulator(wrapped).lives() == lives
    rng, games, steps, endings, clipped = np.random.default_rng(0), [], 0, 0, 0
    while not games:
        assert distance(obs, expected) < 0.2
        action = rng.integers(pool.single_action_space.n, size=1)
        obs, reward, terminated, truncated, infos = pool.step(action)
        expected, *outcome, expected_infos = wrapped.step(action)
        assert np.array_equal([reward, terminated, truncated], outcome)
        assert infos["lives"][0] == emulator(wrapped).lives()
        games = finished_episodes(infos)
        assert games == finished_episodes(expected_infos)
        steps, endings, clipped = steps + 1, endings + terminated[0], clipped + reward[0]
        assert reward[0] in (0, 1)
        if terminated[0]:
            assert (obs == obs[:, :1]).all() and (expected == expected[:, :1]).all()
    assert endings == lives
    assert games[0][1] == steps  # the steps that start a life are not the agent's
    assert games[0][0] == clipped if env_id == "Breakout" else games[0][0] >= 5 * clipped > 0
    assert distance(obs, expected) < 0.2


@pytest.mark.parametrize(
    ("env_id", "sticky"), [("PongNoFrameskip-v4", 0), ("Pong", 0), ("pong", 0), ("ALE/Pong-v5", 0.25)]
)
def test_every_id_is_four_frames_a_step(twins, env_id, sticky):
    pool, wrapped = twins(env_id)
    assert pool.pool.config["repeat_action_probability"] == sticky
    assert emulator(wrapped).getFloat("repeat_action_probability") == sticky
    pool.reset(), wrapped.reset()
    before = emulator(wrapped).getEpisodeFrameNumber()
    for _ in range(10):
        wrapped.step(np.array([0]))
        ram = pool.pool.step(np.array([0]))[-1]["ram"][0]
    assert emulator(wrapped).getEpisodeFrameNumber() - before == 40
    assert sticky or np.array_equal(ram, emulator(wrapped).getRAM())


def test_time_limit_truncates_with_the_true_last_frame(twins):
    uncut, _ = twins("Pong")
    uncut.reset()
    last = [uncut.step(np.array([2]))[0] for _ in range(68)][-1]
    for envs in twins("Pong", max_steps=70):
        first, _ = envs.reset()
        for _ in range(2):  # the second game starts from zero
            steps = [envs.step(np.array([2])) for _ in range(68)]  # FIRE took two of the 70
            obs, _, terminated, truncated, infos = steps[-1]
            assert not any(step[2][0] or step[3][0] for step in steps[:-1])
            assert truncated[0] and not terminated[0]
            assert distance(infos["final_obs"][0], last[0]) < 0.2
            assert distance(obs, first) < 0.2
            assert finished_episodes(infos) == [(sum(step[1][0] for step in steps), 68)] == [(-1, 68)]


def test_a_game_is_at_most_108000_frames():
    assert 107_990 < atari.NOOP_MAX + atari.MAX_STEPS * atari.FRAME_SKIP <= 108_000
    assert dqn_atari.make_envs(dqn_atari.Args(num_envs=1)).pool.config["max_episode_steps"] == atari.MAX_STEPS


@pytest.mark.parametrize("extra_steps", [1, 2, 3])
def test_game_that_ends_while_a_life_is_started_is_logged_once(twins, extra_steps):
    pool, _ = twins("Breakout")
    pool.reset()
    life = next(step for step in range(1, 200) if pool.step(np.array([0]))[2][0])
    for envs in twins("Breakout", max_steps=2 + life + extra_steps):
        envs.reset()
        games = [game for _ in range(life + 5) for game in finished_episodes(envs.step(np.array([0]))[-1])]
        assert games == [(0, life)]
        assert envs.step(np.array([0]))[-1]["lives"][0] == 5


def test_games_that_end_together_are_all_reported():
    pool = atari.AtariPool("Freeway", [1, 2, 3, 4], max_steps=5)  # it has no FIRE
    pool.reset()
    reports = [finished_episodes(pool.step(np.zeros(4, int))[-1]) for _ in range(10)]
    assert reports == ([[]] * 4 + [[(0, 5)] * 4]) * 2


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_seeds_repeat_and_share_no_stream(backend):
    def streams(seed):
        envs = dqn_atari.make_envs(dqn_atari.Args(seed=seed, num_envs=2, env_id="ALE/Pong-v5", env_backend=backend))
        assert envs.metadata["autoreset_mode"] == gym.vector.AutoresetMode.SAME_STEP
        envs.reset()
        frames = np.stack([envs.step(np.full(2, 2 + step % 2))[0] for step in range(40)], axis=1)
        return {stream.tobytes() for stream in frames}

    first = streams(1)
    assert len(first) == 2 and first == streams(1) and not first & streams(2)


def test_tall_games_use_the_wrappers():
    assert not any(map(atari.envpool_plays, ["adventure", "air_raid", "carnival", "journey_escape", "pooyan"]))
    assert isinstance(dqn_atari.make_envs(dqn_atari.Args(env_id="Pooyan", num_envs=1)), gym.vector.SyncVectorEnv)
    assert isinstance(dqn_atari.make_envs(dqn_atari.Args(num_envs=1)), atari.AtariPool)


@pytest.mark.parametrize("actions", [[4], [-1], [0, 0], [0.5]])
def test_bad_actions_never_reach_envpool(actions):
    pool = atari.AtariPool("Breakout", [0])
    pool.reset()
    with pytest.raises(ValueError, match="from 0 to 3"):
        pool.step(np.array(actions))


@pytest.mark.parametrize("env_id", ["Pong-v5", "Pong-v4", "PongDeterministic-v4"])
def test_ambiguous_ids_offer_both_meanings(env_id):
    with pytest.raises(UsageError, match=r"PongNoFrameskip-v4.*ALE/Pong-v5"):
        atari_game(env_id)

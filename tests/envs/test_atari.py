"""The two Atari back ends, held against each other on the real games."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
from helpers import episodes, summary, train

import dqn_atari
import pqn_atari
from cleanrl_utils import enjoy
from cleanrl_utils.envs import PoolEnv, atari, finished_episodes, ids
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import UsageError
from cleanrl_utils.evals import dqn_eval, loop
from cleanrl_utils.huggingface import model_card


@pytest.fixture
def twins():
    """One game on each back end. A single no-op removes the only randomness."""

    def make(env_id, max_steps=atari.STANDARD.max_steps, script=dqn_atari, **flags):
        flags = {"noop_max": 1, "max_episode_frames": 30 + 4 * max_steps} | flags
        pool, wrapped = (
            script.make_envs(script.Args(env_id=env_id, env_backend=backend, **flags), [0])
            for backend in ("envpool", "gymnasium")
        )
        assert isinstance(pool, atari.AtariPool) == flags.get("grey_first", True)
        return pool, wrapped

    return make


def emulator(envs):
    return envs.envs[0].unwrapped.ale


def distance(a, b):
    return np.abs(np.asarray(a, float) - b).mean()


@pytest.mark.parametrize(("env_id", "lives"), [("Breakout", 5), ("SpaceInvaders", 3), ("MsPacman", 3)])
def test_back_ends_agree_on_frames_lives_and_scores(twins, env_id, lives):
    pool, wrapped = twins(env_id)[0], twins(env_id, grey_first=False)[1]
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
    ("env_id", "flags"),
    [("Zaxxon", {}), ("Robotank", {"max_steps": 150}), ("BattleZone", {}), ("Breakout", {"fire_reset": False})],
)
def test_the_back_ends_give_the_very_same_frames_in_games_that_flicker(twins, env_id, flags):
    pool, wrapped = twins(env_id, **flags)
    assert np.array_equal(pool.reset()[0], wrapped.reset()[0]) and wrapped.render()[0].shape == (210, 160, 3)
    for action in np.random.default_rng(0).integers(pool.single_action_space.n, size=(400, 1)):
        (*ours, infos), (*expected, expected_infos) = pool.step(action), wrapped.step(action)
        assert all(map(np.array_equal, ours, expected))
        assert not ours[3][0] or np.array_equal(infos["final_obs"][0], expected_infos["final_obs"][0])


DOPAMINE = {"episodic_life": False, "fire_reset": False, "noop_max": 0}


@pytest.mark.parametrize(
    "flags",
    [{"episodic_life": False}, {"clip_rewards": False}, {"fire_reset": False}, {"full_action_space": True}, DOPAMINE],
    ids=str,
)
def test_back_ends_agree_under_each_protocol_flag(twins, flags):
    pool, wrapped = twins("SpaceInvaders", **flags)
    (obs, _), (expected, _) = pool.reset(), wrapped.reset()
    assert emulator(wrapped).getEpisodeFrameNumber() == (9 if flags.get("fire_reset", True) else 1)
    assert pool.single_action_space == wrapped.single_action_space
    assert pool.single_action_space.n == (18 if "full_action_space" in flags else 6)
    rng, games, endings, earned = np.random.default_rng(0), [], 0, 0
    while not games:
        assert distance(obs, expected) < 0.2
        action = rng.integers(pool.single_action_space.n, size=1)
        obs, *outcome, infos = pool.step(action)
        expected, *expected_outcome, expected_infos = wrapped.step(action)
        assert np.array_equal(outcome, expected_outcome)
        games = finished_episodes(infos)
        assert games == finished_episodes(expected_infos)
        endings, earned = endings + outcome[1][0], earned + outcome[0][0]
    assert distance(obs, expected) < 0.2 and endings == (3 if flags.get("episodic_life", True) else 1)
    assert earned > 0 and (earned == games[0][0]) == ("clip_rewards" in flags)


@pytest.mark.parametrize(("noop_max", "frames"), [(0, {1}), (3, {1, 2, 3})])
def test_back_ends_start_games_after_the_same_numbers_of_frames(twins, noop_max, frames):
    pool, wrapped = twins("Pong", noop_max=noop_max, fire_reset=False)
    starts = {}
    for _ in range(20):
        wrapped.reset()
        starts[emulator(wrapped).getRAM().tobytes()] = emulator(wrapped).getEpisodeFrameNumber()
    assert {starts[pool.pool.reset()[1]["ram"][0].tobytes()] for _ in range(20)} == set(starts.values()) == frames


def test_a_protocol_holds_in_evaluation_and_enjoy_and_is_on_the_card(monkeypatch):
    flags, played, vectorize = DOPAMINE | {"full_action_space": True, "max_episode_frames": 150}, [], atari.vectorize

    def spy(thunks, *inputs):
        played.append(
            inspect.getclosurevars(thunks[0]).nonlocals["protocol"] == atari.Protocol(**flags, grey_first=True)
        )
        return vectorize(thunks, *inputs)

    monkeypatch.setattr(atari, "vectorize", spy)
    run = train("pqn", **flags, total_timesteps=16, save_model=True, eval_episodes=1)
    model, before = run / "pqn_atari.cleanrl_model", len(played)
    assert enjoy.enjoy(enjoy.Args(model_path=str(model), cuda=False)).as_dict() == summary(run)["evaluation"]
    dqn_eval.evaluate(model, pqn_atari.make_env, "Breakout", 1, "", pqn_atari.QNetwork, capture_video=False)
    assert before == 3 and played == [True] * 6
    card = model_card.write(vars(pqn_atari.Args(**flags)), [1.0], "a/b", "PQN", None, False)
    assert "Protocol: sticky_actions 0.0, episodic_life False, clip_rewards True, fire_reset False, noop_max 0" in card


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
    assert 107_990 < atari.NOOP_MAX + atari.STANDARD.max_steps * atari.FRAME_SKIP <= 108_000
    assert dqn_atari.make_envs(dqn_atari.Args(num_envs=1)).pool.config["max_episode_steps"] == atari.STANDARD.max_steps


def test_the_frame_cap_holds_in_training_evaluation_and_enjoy():
    flags = dict(env_id="Freeway", max_episode_frames=230, learning_starts=150)  # it has no FIRE
    run = train("dqn", **flags, save_model=True)
    assert [length for _, _, length in episodes(run)] == summary(run)["evaluation"]["lengths"] == [50, 50]
    played = enjoy.enjoy(enjoy.Args(run_dir="run", max_episode_frames=430, cuda=False))
    assert (played.lengths, played.cut) == ([100, 100], [True, True])
    with pytest.raises(UsageError, match="--max-episode-frames must be"):
        enjoy.enjoy(enjoy.Args(run_dir="run", max_episode_frames=0))


def test_a_game_may_be_longer_than_108000_frames(twins):
    pool, wrapped = twins("Pong", max_episode_frames=400_030)
    assert pool.pool.config["max_episode_steps"] == wrapped.envs[0].get_wrapper_attr("_max_episode_steps") == 100_000
    assert emulator(wrapped).getInt("max_num_frames_per_episode") == 400_030
    assert ids.of(dqn_atari.Args(max_episode_frames=400_030)).max_steps > 100_000


def test_a_long_evaluation_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(loop, "_LINE_SECONDS", 0)
    monkeypatch.setattr(ids, "ATARI", ids.ATARI._replace(games_at_once=2))
    train("rainbow", env_id="Freeway", max_episode_frames=70, total_timesteps=2, save_model=True, eval_episodes=3)
    said = capsys.readouterr().out
    assert "evaluating: 0 of 3 episodes over, 2 at step 9\n" in said and "2 of 3 episodes over, 1 at step 9\n" in said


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
    pool = atari.AtariPool("Freeway", [1, 2, 3, 4], atari.Protocol(max_episode_frames=50))  # it has no FIRE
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
    for game in ("adventure", "air_raid", "carnival", "journey_escape", "pooyan"):
        assert isinstance(dqn_atari.make_envs(dqn_atari.Args(env_id=game), [0]), gym.vector.SyncVectorEnv)
    assert isinstance(dqn_atari.make_envs(dqn_atari.Args(env_id="Pooyan", num_envs=1)), gym.vector.SyncVectorEnv)
    assert isinstance(dqn_atari.make_envs(dqn_atari.Args(num_envs=1)), atari.AtariPool)


@pytest.mark.parametrize("actions", [[4], [-1], [0, 0], [0.5]])
def test_bad_actions_never_reach_envpool(actions):
    pool = atari.AtariPool("Breakout", [0])
    pool.reset()
    with pytest.raises(ValueError, match="expected actions in"):
        pool.step(np.array(actions))


@pytest.mark.parametrize("env_id", ["Pong-v5", "Pong-v4", "PongDeterministic-v4"])
def test_ambiguous_ids_offer_both_meanings(env_id):
    with pytest.raises(UsageError, match=r"PongNoFrameskip-v4.*ALE/Pong-v5"):
        atari_game(env_id)


@pytest.mark.parametrize(
    ("env_id", "digits"), [("UpNDown", {0: 0x99, 1: 0x99, 2: 0x90}), ("VideoPinball", {48: 0x99, 50: 0x99, 52: 0x99})]
)
def test_a_score_counter_that_wraps_takes_no_points_away(env_id, digits):
    env, rng = atari.make_game(env_id), np.random.default_rng(0)
    env.reset(seed=0)
    for frame in range(100):
        env.step(frame % 3)
    for address, value in digits.items():
        env.unwrapped.ale.setRAM(address, value)
    rewards = [env.step(rng.integers(env.action_space.n))[1] for _ in range(1500)]
    assert min(rewards) == 0 and 1_000_000 <= sum(rewards) < 1_100_000


def test_envpool_s_rewards_are_mended_in_the_same_way(monkeypatch):
    pool = atari.AtariPool("UpNDown", [0, 1])
    pool.reset()
    step, rewards = vars(PoolEnv)["_step_some"], {"reward": np.float32([-999_990, -7])}
    monkeypatch.setattr(PoolEnv, "_step_some", lambda *inputs: step(*inputs) | rewards)
    before = pool.returns.copy()
    assert pool.step(np.zeros(2, int))[1].tolist() == [1, -1] and (pool.returns - before).tolist() == [10, -7]

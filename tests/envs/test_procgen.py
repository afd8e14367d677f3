import hashlib
import json

import numpy as np
import pytest
from helpers import DATA

import ppo_procgen
from cleanrl_utils.envs import finished_episodes, procgen
from cleanrl_utils.envs.ids import PROCGEN_GAMES, procgen_game
from cleanrl_utils.errors import UsageError

pytestmark = pytest.mark.quick
RECORDED = json.loads((DATA / "procgen_traces.json").read_text())


def make(**flags):
    return ppo_procgen.make_envs(ppo_procgen.Args(**flags))


def test_traces_cover_every_game_in_both_modes():
    covered = {(trace["game"], trace["mode"]) for trace in RECORDED["traces"]}
    assert covered == {(game, mode) for game in PROCGEN_GAMES for mode in ("easy", "hard")} and len(covered) == 32


@pytest.mark.parametrize("trace", RECORDED["traces"], ids=lambda trace: f"{trace['game']}-{trace['mode']}")
def test_reproduces_openai_procgen(trace):
    level = {"num_levels": 1, "start_level": RECORDED["level"]}
    envs = make(env_id=trace["game"], distribution_mode=trace["mode"], num_envs=1, **level)
    obs, _ = envs.reset()
    assert obs.shape == (1, 64, 64, 3) and obs.dtype == np.uint8
    assert hashlib.sha256(obs[0].tobytes()).hexdigest()[:16] == trace["first_frame"]
    rewards, ends, reported = [], [], []
    for step, action in enumerate(np.random.RandomState(RECORDED["action_seed"]).randint(0, 15, RECORDED["steps"])):
        _, reward, terminated, truncated, infos = envs.step(np.array([action]))
        assert not truncated[0]
        rewards += [[step, round(float(reward[0]), 4)]] * bool(reward[0])
        ends += [step] * bool(terminated[0])
        reported += finished_episodes(infos)
    assert rewards == trace["rewards"] and ends == trace["episode_ends"]
    spans = zip([-1, *ends], ends, strict=False)
    expected = [(sum(reward for step, reward in rewards if a < step <= b), b - a) for a, b in spans]
    assert np.allclose(reported, expected, atol=1e-3) and len(reported) == len(expected)


def test_timeouts_are_terminal_and_all_reported():
    envs = make(env_id="maze", num_envs=4, num_levels=1)
    first, _ = envs.reset()
    for _ in range(2):
        steps = [envs.step(np.full(4, 4)) for _ in range(500)]  # action 4 stands still
        obs, _, terminated, truncated, infos = steps[-1]
        assert terminated.all() and not truncated.any() and not any(step[2].any() for step in steps[:-1])
        assert finished_episodes(infos) == [(0, 500)] * 4
        assert np.array_equal(obs, first)


def test_seed_orders_the_levels_within_their_range():
    def begin(seed):
        obs, infos = make(seed=seed, num_envs=16, num_levels=10, start_level=100).reset()
        return obs, infos["level_seed"].tolist()

    (obs, levels), (again, _), (_, other) = begin(1), begin(1), begin(2)
    assert np.array_equal(obs, again)
    assert levels != other and levels[1:] != other[:-1]
    assert set(levels + other) <= set(range(100, 110))


@pytest.mark.parametrize(
    ("mode", "games"),
    [
        ("extreme", "chaser dodgeball leaper starpilot"),
        ("memory", "caveflyer dodgeball heist jumper maze miner"),
        ("exploration", "caveflyer climber coinrun heist jumper leaper maze ninja"),
    ],
)
def test_a_mode_plays_in_the_games_that_have_it_and_is_an_error_in_the_others(mode, games):
    for game in games.split():
        envs = make(env_id=game, distribution_mode=mode, num_envs=1)
        envs.reset()
        assert envs.step(np.array([1]))[0].std() > 0
    for game in set(PROCGEN_GAMES) - set(games.split()):
        with pytest.raises(UsageError, match="it has easy, hard"):
            make(env_id=game, distribution_mode=mode)


def test_the_last_32_bit_level_plays():
    _, infos = make(num_envs=1, num_levels=1, start_level=procgen.LEVEL_LIMIT - 1).reset()
    assert infos["level_seed"][0] == 2**31 - 2


@pytest.mark.parametrize(("count", "first"), [(200, 0), (500, 10**9), (5, 2**31 - 6), (2**31 - 2, 0)])
def test_held_out_levels_are_disjoint_and_valid(count, first):
    held_count, held_first = procgen.held_out(count, first)
    assert held_count > 0 and held_first >= 0 and held_first + held_count <= procgen.LEVEL_LIMIT
    assert held_first >= first + count or held_first + held_count <= first


def test_ids():
    assert {procgen_game(name) for name in ("CoinRun", "COINRUN", "procgen:procgen-coinrun-v0")} == {"coinrun"}

"""What `contract.py` asks of a script, for every one of them."""

import numpy as np
import pytest
import torch
from helpers import EVERY_SCRIPT, SCRIPTS, small_args

from benchmarks.scripts import flags_of
from cleanrl_utils import config, contract
from cleanrl_utils.evals import act, playing
from cleanrl_utils.run import start, trials

pytestmark = [pytest.mark.quick, EVERY_SCRIPT]


def test_it_has_the_names_and_marks_the_free_flags(algorithm):
    args = contract.checked_script(vars(SCRIPTS[algorithm])).Args()
    start.check_flags(args)
    assert set(config.free_flags(args)) == config.FREE_FLAGS & vars(args).keys()


def test_a_seed_fixes_a_game_and_its_play_whatever_is_beside_it(algorithm):
    script = SCRIPTS[algorithm]
    args = small_args(algorithm, **flags_of(script, fire_reset=True))  # Breakout looks the same until the serve

    def last_game(seeds):
        envs = script.make_envs(args, seeds)
        trials.check_envs(envs, len(seeds))
        torch.manual_seed(0)
        network, seen = script.make_network(args, envs), []
        policy, obs = script.make_policy(args, network, seeds), envs.reset(seed=seeds)[0]
        with playing(network):
            for step in range(12):
                actions = act(policy, torch.from_numpy(obs), np.arange(len(seeds)), np.full(len(seeds), not step))
                obs = envs.step(actions)[0]
                seen.append((actions[-1].round(3).tolist(), obs[-1].round(3).tobytes()))
        envs.close()
        return seen

    assert last_game([3, 4]) == last_game([4]) != last_game([3])

"""Scripts repeat what they share, since each is read alone. These tests keep the copies from drifting apart."""

import ast
import difflib
import itertools
import re
from pathlib import Path

import pytest
from helpers import SCRIPTS

pytestmark = pytest.mark.quick


def source(algorithm):
    return Path(SCRIPTS[algorithm].__file__).read_text()


def definitions(algorithm):
    text = source(algorithm)
    return {node.name: ast.get_source_segment(text, node) for node in ast.parse(text).body if hasattr(node, "name")}


def flags(algorithm):
    return dict(re.findall(r'\n    (\w+): (.*\n    """.*""")', definitions(algorithm)["Args"]))


@pytest.mark.parametrize(
    ("one", "other", "own"),
    [
        ("ppo", "ppo_lstm", "Args check Agent make_network make_policy Batch sample_actions ppo_loss train"),
        ("dqn", "pqn", "Args check QNetwork make_network Batch td_loss train"),
        ("dqn", "rainbow", "Args check QNetwork make_network Batch ReplayBuffer td_target td_loss train"),
        ("rainbow", "bbf", "Args check QNetwork make_network Batch ReplayBuffer td_target update_target train"),
        ("ppo", "ppo_atari", "Args check make_envs Agent make_network make_policy train"),
        (
            "ppo_atari",
            "ppo_gym",
            "Args check make_env make_envs Agent make_network make_policy Batch gae normalize ppo_loss train",
        ),
        (
            "ppo_gym",
            "ppo_continuous",
            "Args check make_env make_envs Agent make_network make_policy Batch log_prob_of ppo_loss train",
        ),
        ("ppo_continuous", "sac", "Args check Agent make_network make_policy Batch train"),
        ("dqn", "ppo_atari", "Args check make_network make_policy Batch train"),
    ],
)
def test_definitions_of_one_name_are_the_same(one, other, own):
    first, second = definitions(one), definitions(other)
    assert {name for name in first.keys() & second.keys() if first[name] != second[name]} == set(own.split())


def test_every_ppo_scales_rewards_alike():
    assert definitions("ppo")["RewardScaler"] == definitions("ppo_gym")["RewardScaler"]


def test_all_that_the_recurrent_script_changes_in_ppo_s_loop_and_loss_is_about_memory():
    plain, recurrent = definitions("ppo"), definitions("ppo_lstm")
    assert recurrent.keys() ^ plain.keys() == {"LSTM", "glorot"}
    for name in ("train", "ppo_loss", "sample_actions", "Batch"):
        before, after = plain[name].splitlines(), recurrent[name].splitlines()
        for kind, _, _, start, stop in difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
            lines = "\n".join(after[start:stop])
            assert kind == "equal" or re.search("memory|firsts|lstm|steps=args.num_steps", lines)


def test_flags_of_one_name_agree():
    def differing(one, other):
        first, second = flags(one), flags(other)
        return {name for name in first.keys() & second.keys() if first[name] != second[name]}

    assert differing("ppo", "ppo_lstm") == {"network", "num_minibatches"}
    assert flags("ppo_lstm").keys() ^ flags("ppo").keys() == {"lstm_size", "layer_norm"}
    assert differing("dqn", "pqn") == {"num_envs", "total_timesteps", "learning_rate"}
    assert differing("dqn", "rainbow") == {
        *("learning_rate", "target_network_frequency", "double_q", "n_step"),
        *("eval_epsilon", "start_e", "end_e", "exploration_fraction"),
    }
    common = set(itertools.dropwhile(lambda name: name != "seed", flags("dqn"))) - {"log_every", "eval_epsilon"}
    assert all(common <= flags(algorithm).keys() for algorithm in SCRIPTS)
    assert differing("dqn", "ppo") & common == {"seed", "eval_every", "eval_episodes"}

"""What a release offered still works. Its archive holds its scripts, and its public names with their parameters."""

import importlib
import inspect
import json
import tarfile
from pathlib import Path

import pytest
from copies import edited
from helpers import SCRIPTS, episodes, same, state, stop_at, summary, train

from cleanrl_utils import enjoy
from cleanrl_utils.errors import Stopped, UsageError

with tarfile.open(Path(__file__).with_name("released_5925741.tar.xz")) as archive:
    RELEASED = {name: archive.extractfile(name).read().decode() for name in archive.getnames()}
NAMES = json.loads(RELEASED["names.json"])


def released(algorithm, *edits):
    name = Path(SCRIPTS[algorithm].__file__).name
    return edited(algorithm, *edits, name=f"old_{name}", source=RELEASED[name])


@pytest.mark.parametrize("module", NAMES)
def test_names_and_parameters(module):
    """A parameter is listed with "=" if it had a default."""
    for name, parameters in NAMES[module].items():
        value = importlib.import_module(module)
        for part in name.split("."):
            value = getattr(value, part) if hasattr(value, part) else getattr(value, "__annotations__", {})[part]
        if parameters is not None:
            now = [
                p
                for p in inspect.signature(value).parameters.values()
                if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            ]
            assert [p.name for p in now[: len(parameters)]] == [p.rstrip("=") for p in parameters], name
            assert all(p.default is not p.empty or p.name in parameters for p in now), name


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_released_script_trains_resumes_and_plays_as_today_s_does(algorithm, monkeypatch):
    script = released(algorithm)
    for run, folder in ((script.run, "old"), (lambda folder, **flags: train(algorithm, folder, **flags), "new")):
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(92, patch)
            run(folder, save_model=True)
        run(folder, save_model=True)
    assert same(state("old")["parts"], state("new")["parts"]) and episodes("old") == episodes("new")
    played = enjoy.enjoy(enjoy.Args(run_dir="old", cuda=False))
    assert played.as_dict() == summary("old")["evaluation"] == summary("new")["evaluation"]


def test_a_released_script_s_edited_wrappers_are_not_passed_over():
    stack = "        env = gym.wrappers.FrameStackObservation(env, 4)"
    with pytest.raises(UsageError, match="--env-backend gymnasium"):
        released("dqn", (stack, "        env = gym.wrappers.TransformReward(env, abs)\n...")).run()

"""The record of our MuJoCo returns."""

import json
from pathlib import Path

import pytest
from helpers import SCRIPTS
from studies import write_run

from benchmarks import mujoco
from cleanrl_utils.errors import UsageError


def finish(name, score, **flags):
    folder = write_run(name, 0, "sac", {"mean_return": score}, **flags)
    more = {"git_commit": "0123456789", "defaults": vars(SCRIPTS["sac"].Args()), "training_return": -2.04}
    for path in (folder / "config.json", folder / "summary.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | more))
    mujoco.record([folder], Path("record.csv"))


def test_the_record_keeps_a_run_s_first_score_and_takes_only_the_defaults():
    finish("a", 5), finish("b", 9)
    with pytest.raises(UsageError, match="--tau"):
        finish("c", 1, tau=0.1, seed=2)
    assert Path("record.csv").read_text().splitlines()[1:] == ["x.py,Hopper-v4,1,1000,-2.0,5,0.2,0123456"]

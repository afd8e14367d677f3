"""What a release offered still works. Its archive holds its scripts, and its public names with their parameters."""

import importlib
import inspect
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from copies import edited
from helpers import (
    DATA,
    SCRIPTS,
    assert_steps_never_go_back,
    episodes,
    same,
    state,
    stop_at,
    summary,
    train,
    updates,
    weights,
)

from benchmarks.scripts import flags_of
from cleanrl_utils import __version__, enjoy, status
from cleanrl_utils.errors import Stopped, UsageError
from cleanrl_utils.report import study


def unpacked(release):
    with tarfile.open(DATA / f"released_{release}.tar.xz") as archive:
        return {name: archive.extractfile(name).read().decode() for name in archive.getnames()}


RELEASED = {release: unpacked(release) for release in ("5925741", "66af77f")}
NAMES = {
    (release, module): names
    for release in RELEASED
    for module, names in json.loads(RELEASED[release]["names.json"]).items()
}
FILES = {algorithm: Path(script.__file__).name for algorithm, script in SCRIPTS.items()}
SCRIPTS_OF = [
    (release, algorithm) for release in RELEASED for algorithm, name in FILES.items() if name in RELEASED[release]
]


def released(release, algorithm, *edits):
    return edited(algorithm, *edits, name=f"old_{FILES[algorithm]}", source=RELEASED[release][FILES[algorithm]])


@pytest.mark.quick
@pytest.mark.parametrize(("release", "module"), NAMES)
def test_names_and_parameters(release, module):
    """A parameter is listed with "=" if it had a default."""
    for name, parameters in NAMES[release, module].items():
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


@pytest.mark.parametrize(("release", "algorithm"), SCRIPTS_OF)
def test_a_released_script_trains_resumes_and_plays_as_today_s_does(release, algorithm, monkeypatch, capsys):
    script, flags = (
        released(release, algorithm),
        flags_of(SCRIPTS[algorithm], save_model=True, eval_epsilon=1, eval_episodes=1),
    )
    monkeypatch.setattr(SCRIPTS["ppo_lstm"], "glorot", list)  # the release's IMPALA starts from PyTorch's weights
    for run, folder in ((script.run, "old"), (lambda folder, **flags: train(algorithm, folder, **flags), "new")):
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(92, patch)
            run(folder, **flags)
        run(folder, **flags)
    old, new = state("old")["parts"], state("new")["parts"]
    for name in new.get("replay", {}).keys() - old.get("replay", {}).keys():  # today's saves all its attributes
        del new["replay"][name]
    for group in old["optimizer"]["param_groups"] + new["optimizer"]["param_groups"]:
        group["lr"] = torch.as_tensor(group["lr"])  # today's PQN has a float
    assert same(old, new) and episodes("old") == episodes("new") and "EnvPool cannot" not in capsys.readouterr().out
    played = enjoy.enjoy(enjoy.Args(run_dir="old", cuda=False))
    assert played.as_dict() == summary("old")["evaluation"] == summary("new")["evaluation"]


def test_a_released_script_s_edited_wrappers_are_not_passed_over():
    stack = "        env = gym.wrappers.FrameStackObservation(env, 4)"
    with pytest.raises(UsageError, match="--env-backend gymnasium"):
        released("5925741", "dqn", (stack, "        env = gym.wrappers.TransformReward(env, abs)\n...")).run()


@pytest.mark.parametrize("algorithm", [algorithm for release, algorithm in SCRIPTS_OF if release == "66af77f"])
def test_a_run_of_66af77f_plays_is_reported_and_goes_on(algorithm, capsys):
    """Real small runs with snapshots. Most of their weights began as zeros, so that they compress."""
    with tarfile.open(DATA / "runs_66af77f.tar.xz") as archive:
        archive.extractall(members=[one for one in archive if Path(one.name).parts[0] == algorithm], filter="data")
    run = Path(algorithm)
    stored, logged, table = summary(run), episodes(run), (run / "evaluations.csv").read_text()
    assert enjoy.enjoy(enjoy.Args(run_dir=algorithm, cuda=False)).as_dict() == stored["evaluation"]
    shutil.copy(run / "snapshots/64.cleanrl_model", "bare")
    lengths = [int(row.split(",")[3]) for row in table.splitlines() if row.startswith("64,train")]
    assert enjoy.enjoy(enjoy.Args(model_path="bare", cuda=False)).lengths == lengths
    ((experiment,), problems), _ = study.load([run]), status.main([algorithm])
    assert experiment.runs[0].summary == stored and not problems and "1 finished" in capsys.readouterr().out

    before = weights(run)
    SCRIPTS[algorithm].train(SCRIPTS[algorithm].Args(resume=algorithm, total_timesteps=192, eval_every=1000))
    assert summary(run)["gradient_steps"] == updates(algorithm, 192) and not same(weights(run), before)
    assert episodes(run)[: len(logged)] == logged and (run / "evaluations.csv").read_text().startswith(table)
    assert summary(run / f"earlier/step-{stored['global_step']}") == stored
    assert json.loads((run / "config.json").read_text())["versions"]["onefile-rl"] == __version__ != "0.1.0"
    assert_steps_never_go_back(run)

"""Flags, and the refusal of bad ones before anything is made."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SCRIPTS

import dqn_atari
import ppo_procgen
from cleanrl_utils import cli, config
from cleanrl_utils.envs import procgen
from cleanrl_utils.system import machine


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--track", {"track": True}),
        ("--track True --seed 3", {"track": True, "seed": 3}),
        ("--cuda False", {"cuda": False}),
        ("--cuda=false", {"cuda": False}),
        ("--no-cuda --no_torch_deterministic", {"cuda": False, "torch_deterministic": False}),
        ("--env_id Pong", {"env_id": "Pong"}),
        ("--gym-id Pong", {"env_id": "Pong"}),
        ("--total-timesteps 2e7", {"total_timesteps": 20_000_000}),
        ("--total-timesteps 20_000_000", {"total_timesteps": 20_000_000}),
        ("--exp-name 1e7 --hf-entity ''", {"exp_name": "1e7"}),
        ("--exp-name=--a_b=c --precision bf16", {"exp_name": "--a_b=c", "precision": "bf16"}),
        ("--seed 2 --seed 3 --wandb-entity None", {"seed": 3}),
    ],
)
def test_spellings(line, expected):
    assert cli.parse(dqn_atari.Args, shlex.split(line)) == dqn_atari.Args(**expected)


def test_a_printed_command_gives_back_its_flags():
    args = ppo_procgen.Args(exp_name="-a b'$(c)", gae=False, anneal_lr=True, target_kl=1e-7, ent_coef=-1.0)
    assert cli.parse(ppo_procgen.Args, shlex.split(config.command_line([], vars(args)))) == args


@pytest.mark.parametrize("script", SCRIPTS.values())
def test_help_explains_every_flag(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.parse(script.Args, ["--help"])
    text, source = " ".join(re.sub("[│]", "", capsys.readouterr().out).split()), Path(script.__file__).read_text()
    for field in dataclasses.fields(script.Args):
        sentence = re.search(rf'\n    {field.name}: .*\n    """(.+)"""', source)[1]
        assert config.flag(field.name) in text and sentence[:8] in text


def test_help_is_quiet_when_its_reader_has_left():
    read, write = os.pipe()
    os.close(read)
    result = subprocess.run([sys.executable, "-u", dqn_atari.__file__, "--help"], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (result.returncode, result.stderr) == (0, b"")


def refusal(script, line, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", *shlex.split(line)])
    monkeypatch.setattr(script, "make_envs", lambda *args: pytest.fail("a game was started"))
    before = set(Path().rglob("*"))
    with pytest.raises(SystemExit) as stop:
        script.main()
    message = capsys.readouterr().err
    assert stop.value.code == 2 and len(message.splitlines()) <= 2
    assert set(Path().rglob("*")) == before
    return message


BAD = {
    "both": [
        ("--seed -1", "--seed must be from 0"),
        ("--seed 5e9", "--seed must be from 0"),
        ("--seed 1.5", "--seed takes a whole number"),
        ("--seed", "--seed needs a value"),
        ("--sed 1", "did you mean --seed"),
        ("Pong", "only one"),
        ("--cuda maybe", "--cuda takes True or False"),
        ("--precision fp16", "fp32, tf32, bf16"),
        ("--total-timesteps lots", "takes a number"),
        ("--total-timesteps 1e999999", "under 1e18"),
        ("--total-timesteps 0", "--total-timesteps must be 1 or more"),
        ("--learning-rate nan", "finite"),
        ("--learning-rate 1e999", "finite"),
        ("--learning-rate 0", "--learning-rate must be above 0"),
        ("--gamma 1.01", "--gamma must be from 0 to 1"),
        ("--num-envs 0", "--num-envs must be from 1"),
        ("--num-envs 1e9", "--num-envs must be from 1"),
        ("--eval-episodes 0", "--eval-episodes"),
        ("--checkpoint-minutes -1", "--checkpoint-minutes"),
        ("--exp-name ''", "--exp-name"),
        ("--exp-name caf\udce9", "--exp-name is not UTF-8"),
        ("--env-id ''", "--env-id"),
        ("--resume nowhere", "not a run folder"),
        ("--run-dir file/run", "--run-dir: .*file is not a folder"),
        ("--run-dir /proc/run", "--run-dir"),
        (f"--run-dir {'x' * 300}", "--run-dir"),
        ("--load-model absent", "no model file"),
        ("--load-model file --capture-video", "not a state dict"),
        ("--upload-model", "hf auth login"),
        ("--load-model .", "not a run folder"),
        ("--transfer", "needs --load-model"),
        ("--save-every -1", "--save-every"),
    ],
    "dqn": [
        ("--env-id Brekout", "did you mean Breakout"),
        ("--env-id ale_py:ALE/Brekout-v5", r"did you mean ALE/Breakout-v5\?"),
        ("--env-id coinrun", "use ppo_procgen.py"),
        ("--env-id Pong-v5", "ambiguous"),
        ("--buffer-size 1e12", "GB of memory.*lower --buffer-size"),
        ("--batch-size 1e9", "GB of memory.*lower --batch-size"),
        ("--buffer-size 10 --n-step 3", "--buffer-size must be"),
        ("--train-frequency 0", "--train-frequency"),
        ("--tau 0", "--tau"),
        ("--end-e 2", "--end-e"),
        ("--noop-max -1", "--noop-max"),
        ("--max-episode-frames 0", "--max-episode-frames must be from 46"),
    ],
    "rainbow": [
        ("--env-id coinrun", "use ppo_procgen.py"),
        ("--buffer-size 10", "--buffer-size must be"),
        ("--n-atoms 1", "--n-atoms"),
        ("--n-atoms 1e5", "GB of memory.*lower --n-atoms"),
        ("--hidden-size 1e7", "GB of memory.*lower --hidden-size"),
        ("--v-min 10", "--v-min must be below"),
        ("--prioritized-replay-alpha -1", "--prioritized-replay-alpha"),
        ("--prioritized-replay-beta 2", "--prioritized-replay-beta"),
        ("--v-max 1e39", "--v-max must be from"),
        ("--prioritized-replay-eps 0", "--prioritized-replay-eps"),
        ("--max-grad-norm 0", "--max-grad-norm"),
        ("--noop-max 500 --max-episode-frames 500", "--max-episode-frames must be from 516"),
    ],
    "bbf": [
        ("--env-id coinrun", "use ppo_procgen.py"),
        ("--buffer-size 9", "--buffer-size must be 10 or more"),
        ("--jumps 20 --buffer-size 19", "--buffer-size must be 20 or more"),
        ("--replay-ratio 0", "--replay-ratio"),
        ("--shrink 1.5", "--shrink"),
        ("--start-n-step 0", "--start-n-step"),
        ("--width 0", "--width"),
        ("--hidden-size 1e6", "GB of memory.*lower --hidden-size"),
        ("--no-clip-rewards", "set --v-min and --v-max"),
    ],
    "pqn": [
        ("--env-id Pong-v5", "ambiguous"),
        ("--q-lambda 1.5", "--q-lambda"),
        ("--noop-max -1", "--noop-max"),
        ("--num-minibatches 7", "must divide"),
        ("--total-timesteps 1000", "1,024 steps"),
        ("--num-steps 1e9 --total-timesteps 1e12", "GB of memory.*lower --num-steps"),
    ],
    "ppo_atari": [
        ("--env-id CartPole-v1", "ppo.py takes any"),
        ("--env-id my_game:Mine-v0", "ppo.py takes any"),
        ("--noop-max -1", "--noop-max"),
        ("--num-minibatches 7", "must divide"),
    ],
    "ppo_gym": [
        ("--env-id Pendulum-v1", r"has the actions Box.*use ppo_continuous_action.py or sac_continuous_action.py"),
        ("--env-id CartPol-v1", "Did you mean: `CartPole`"),
        ("--env-id nonesuch:Game-v0", "No module named 'nonesuch'"),
        ("--env-id ALE/Pong-v5", "or ppo_atari.py"),
        ("--env-id coinrun", "use ppo_procgen.py"),
        ("--env-kwargs size=8", "takes a JSON object"),
        ("--env-kwargs '{\"size\": 8}'", "unexpected keyword argument 'size'"),
        ("--num-steps 1e11 --total-timesteps 1e13", "GB of memory.*lower --num-steps"),
    ],
    "ppo_continuous": [("--env-id ALE/Pong-v5", "or ppo_atari.py"), ("--num-minibatches 7", "must divide")],
    "sac": [
        ("--tau 0", "--tau"),
        ("--q-lr 0", "--q-lr"),
        ("--policy-frequency 0", "--policy-frequency"),
        ("--buffer-size 1e12 --total-timesteps 1e12", "GB of memory.*lower --buffer-size"),
    ],
    "ppo_lstm": [
        ("--num-minibatches 128", "must divide the 64 environments"),
        ("--network mlp", "impala, cnn, flat"),
        ("--network flat --pool-head", "--pool-head applies"),
        ("--lstm-size 0", "--lstm-size"),
        ("--lstm-size 1e6", "GB of memory.*lower --lstm-size"),
    ],
    "ppo": [
        ("--env-id Acrobot-v1", "ppo.py takes any"),
        ("--env-id starpilt", "did you mean starpilot"),
        ("--env-id PongNoFrameskip-v4", "use dqn_atari.py"),
        ("--distribution-mode memory", "it has easy, hard, extreme"),
        ("--num-minibatches 7", "--num-minibatches must divide"),
        ("--num-minibatches 16384", "one sample each"),
        ("--num-envs 1 --num-steps 1 --num-minibatches 1", "raise --num-steps"),
        ("--env-id coinrn", "did you mean coinrun"),
        ("--total-timesteps 1000", "16,384 steps"),
        ("--num-levels -1", "--num-levels"),
        ("--num-levels 200 --start-level 2147483600", "32-bit"),
        ("--start-level 5", "no effect"),
        ("--env-id maze --distribution-mode exploration --num-levels 5", "one fixed level"),
        ("--num-steps 1e9 --total-timesteps 1e12", "GB of memory.*lower --num-steps"),
        ("--model-scale 1e4", "GB of memory.*lower --model-scale"),
        ("--target-kl 0", "--target-kl"),
        ("--network cnn --model-scale 2", "--model-scale applies"),
        ("--network mlp --pool-head", "--pool-head applies"),
    ],
}


@pytest.mark.parametrize(
    ("algorithm", "line", "cause"), [(name, *case) for name in SCRIPTS for case in BAD["both"] + BAD[name]]
)
def test_bad_input_is_refused_before_any_folder_or_game(algorithm, line, cause, monkeypatch, capsys):
    Path("file").write_text("text")
    small = "--no-cuda --buffer-size 1000" if algorithm in ("dqn", "rainbow") else "--no-cuda"
    if algorithm == "sac":
        line, cause = (text.replace("--learning-rate", "--policy-lr") for text in (line, cause))
    assert re.search(cause, refusal(SCRIPTS[algorithm], f"{small} {line}", monkeypatch, capsys))


def test_unwritable_folder(monkeypatch, capsys):
    monkeypatch.setattr(os, "access", lambda *args: False)  # root can write anywhere, so permissions would not do
    assert "not writable" in refusal(ppo_procgen, "", monkeypatch, capsys)


def test_missing_system_libraries_are_named(monkeypatch, capsys):
    def missing(*args):
        raise OSError("libGL.so.1: cannot open shared object file")

    procgen.load_qt.cache_clear()
    monkeypatch.setattr(procgen.ctypes, "CDLL", missing)
    assert re.search(r"(?s)libGL\.so\.1.*libgl1 and libglib2\.0-0", refusal(ppo_procgen, "", monkeypatch, capsys))


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "2000000000", "cpu.max": "50000 100000"}),
        (
            "4:memory:/job\n3:cpu,cpuacct:/",
            {
                "memory/job/memory.limit_in_bytes": "2000000000",
                "cpu/cpu.cfs_quota_us": "1",
                "cpu/cpu.cfs_period_us": "1",
            },
        ),
    ],
)
def test_container_limits(groups, files, monkeypatch, capsys):
    for name, text in {"own": groups, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUP_ROOT", Path())
    monkeypatch.setattr(machine, "OWN_CGROUPS", Path("own"))
    assert machine.cores() == 1
    assert "the limit here is 2.0 GB; lower --buffer-size" in refusal(dqn_atari, "--no-cuda", monkeypatch, capsys)


@pytest.mark.parametrize("limit", ["-d 4000000", "-v 7000000"])
def test_a_buffer_past_a_ulimit_is_refused(limit):
    command = f"ulimit {limit}; exec {shlex.join([sys.executable, dqn_atari.__file__, '--no-cuda'])}"
    result = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    assert result.returncode == 2 and re.fullmatch(r"error: .* lower --buffer-size\n", result.stderr)


def test_dqn_under_torchrun_points_to_a_sweep(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "cleanrl_utils.benchmark" in refusal(dqn_atari, "", monkeypatch, capsys)

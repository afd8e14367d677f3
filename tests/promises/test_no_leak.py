"""An upload publishes only what was asked for. These use commands and documented names, and a loopback Hub."""

import io
import json
import socket
from pathlib import Path

import pytest
import torch
from helpers import python, scalars, summary, train, words

UPLOAD = ("-m", "cleanrl_utils.huggingface")
REPO = "tester/CartPole-v1-ppo-seed1"
HOST = "lab-node-17"
GAME = """
import gymnasium as gym
gym.register("Mine-v0", entry_point=lambda **options: gym.make("CartPole-v1").unwrapped, max_episode_steps=20)
"""


def flags_in(hub, repo):
    return json.loads(hub.repos[repo]["config.json"])["args"]


def test_a1_an_upload_is_private_lists_its_files_and_holds_no_path_or_host(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "gethostname", lambda: HOST)
    Path("leaky_game.py").write_text(GAME)
    home = tmp_path / "private folder"
    options = {"levels": str(home / "levels.json"), "server": f"{HOST}:80"}
    flags = dict(env_id="leaky_game:Mine-v0", env_kwargs=json.dumps(options), save_model=True)
    run = train("ppo_gym", home / "run", **flags, load_model=str(train("ppo_gym", home / "first", **flags)))
    assert HOST in next(run.glob("events*")).name

    upload = f"from cleanrl_utils import huggingface; huggingface.main([{str(run)!r}])"
    said = python("-c", f"import socket; socket.gethostname = lambda: {HOST!r}; {upload}")
    ((repo, files),) = hub.repos.items()
    assert not hub.public and f"Uploading to the private repository {repo}: {', '.join(files)}\n" in said
    for name, content in files.items():
        for secret in (HOST, "private folder", str(tmp_path.parent), tmp_path.name):
            assert secret not in name and secret.encode() not in content, (name, secret)

    assert flags_in(hub, repo)["env_kwargs"] == "<withheld>" and "a key: --env-kwargs, --load-model" in said
    play = ["-m", "cleanrl_utils.enjoy", "--hf-repository", repo, "--env-id", flags["env_id"], "--json", "played"]
    assert "without its --env-kwargs" in python(*play, code=2)
    python(*play, "--env-kwargs", flags["env_kwargs"])
    assert json.loads(Path("played").read_text())["returns"] == summary(run)["evaluation"]["returns"]
    weights = torch.load(io.BytesIO(files["ppo.cleanrl_model"]))
    torch.testing.assert_close(weights, torch.load(run / "ppo.cleanrl_model"), rtol=0, atol=0)
    for name in files:
        Path(name).write_bytes(files[name])
    assert scalars(".") == {tag: points for tag, points in scalars(run).items() if "hyperparameters" not in tag}


def test_a1_a_flag_is_uploaded_as_it_is_or_not_at_all(hub):
    train("ppo_gym", save_model=True)
    local = ["/", "a/b.txt", HOST, f"{HOST.upper()}.example:1", "sqlite:////x.db", "-I/inc", "C:\\x", '{"api_key": 1}']
    plain = ["{}", '{"map_name": "8x8", "size": 3}', f"{HOST}0"]
    code = f"""
import ppo, socket
from cleanrl_utils.huggingface import push_to_hub
socket.gethostname = lambda: {HOST!r}
for i, text in enumerate({local + plain!r}):
    push_to_hub(ppo.Args(env_kwargs=text), [1.0], f"tester/{{i}}", "PPO", "run")
"""
    python("-c", code)
    cards = [files["README.md"].decode() for files in hub.repos.values()]
    assert ["<withheld>" in card for card in cards] == [True] * len(local) + [False] * len(plain)
    assert all(text in card for text, card in zip(plain, cards[len(local) :], strict=True))


def test_a1_a2_only_public_makes_a_public_repository_or_uploads_to_one(hub):
    said = python(*words("ppo_gym", upload_model=True, public=True, run_dir="run"))
    assert hub.public == {REPO} and said.index(f"ppo.py go to the public repository {REPO}") < said.index("Device:")
    extension = words("ppo_gym", upload_model=True, total_timesteps=128, run_dir="run")
    for command in ([*UPLOAD, "run"], [*UPLOAD, "run", "--private", "--hf-repository", REPO], extension):
        assert f"{REPO} is public" in python(*command, code=2)
    assert hub.commits == 1 and summary("run")["global_step"] == 96
    python(*extension, "--public")
    assert list(hub.repos) == [REPO] and flags_in(hub, REPO)["total_timesteps"] == 128
    python(*UPLOAD, "run/earlier/step-96")  # A3: which must not replace the later result
    assert [flags_in(hub, repo)["total_timesteps"] for repo in hub.repos] == [128, 96] and hub.public == {REPO}


def test_a1_a2_from_python(hub):
    train("ppo_gym", save_model=True)
    code = """
import ppo, pytest
from cleanrl_utils.huggingface import push_to_hub
def push(name, **options):
    push_to_hub(ppo.Args(), [1.0], f"tester/{name}", "PPO", "run", **options)
push("default"), push("open", public=True), push("cleanrl", private=False)
with pytest.raises(ValueError, match="is public"):
    push("open")
"""
    python("-c", code)
    assert hub.public == {"tester/open", "tester/cleanrl"} and hub.commits == len(hub.repos) == 3


@pytest.mark.parametrize("at_once", [False, True])
def test_a3_each_variant_gets_a_repository_of_its_own(at_once, hub):
    for gamma in (0.9, 0.8):
        train("ppo_gym", f"gamma={gamma}", gamma=gamma, save_model=True)
    python(*UPLOAD, "gamma=0.9")
    if at_once:  # the first upload lands after the second has looked
        landing, hub.repos[REPO], head = hub.repos[REPO], {}, hub.heads.pop(REPO)
        hub.before_commit = lambda: (hub.repos[REPO].update(landing), hub.heads.update({REPO: head}))
    python(*UPLOAD, "gamma=0.8")
    assert [flags_in(hub, repo)["gamma"] for repo in hub.repos] == [0.9, 0.8] and not hub.public


def test_a_replaced_upload_leaves_none_of_its_code_behind(hub):
    Path("first_game.py").write_text(GAME)
    python(*UPLOAD, train("ppo_gym", "a", env_id="first_game:Mine-v0", save_model=True), "--hf-repository", "tester/x")
    hub.repos["tester/x"]["demo.py"] = b"added by its owner"
    python(*UPLOAD, train("ppo_gym", "b", save_model=True), "--hf-repository", "tester/x")
    assert {name for name in hub.repos["tester/x"] if name.endswith(".py")} == {"ppo.py", "demo.py"}


def test_a4_a_missing_folder_is_named(hub):
    code = """
import pathlib, cleanrl_utils
for source in ("runs/cartpole", "./study/a", pathlib.Path("study/b"), "study/c"):
    try:
        cleanrl_utils.load_agent(source)
    except ValueError as error:
        print(repr(error))
"""
    lines = python("-c", code).splitlines()
    for line, name in zip(lines, ("runs/cartpole", "study/a", "study/b", "study/c"), strict=True):
        assert "no run folder" in line and str(Path(name).absolute()) in line and ("Hub" in line) == (name == "study/c")

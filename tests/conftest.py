import contextlib
import gc
import os
import shlex
import socket
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or it keeps a pool of processes
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}

import forks
import psutil
import pytest
import relay
from hub_server import TOKEN, Hub


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks through torch and the other libraries again


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the tests away from the user's tokens, caches and state, and from the real Hub."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_STATE_HOME", "HF_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / name.lower()))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("HF_TOKEN", raising=False)
        yield


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """Whatever a test starts is in its folder too, which is how it is found and ended, pass or fail."""
    monkeypatch.chdir(tmp_path)
    yield
    for process in psutil.process_iter(["cwd"]):
        if process.pid != os.getpid() and Path(process.info["cwd"] or "/").is_relative_to(tmp_path):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(scope="session")
def relay_server():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        forks.launch(server := forks.CONTEXT.Process(target=relay.serve, args=(listener,)))
        python, command = Path(folder, "python"), [sys.executable, "-S", relay.__file__, f"{folder}/socket"]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        python.chmod(0o755)
        yield str(python)
        server.kill()


@pytest.fixture
def relayed(relay_server, monkeypatch):
    """What a sweep or torchrun starts is forked too."""
    monkeypatch.setattr(sys, "executable", relay_server)
    monkeypatch.setenv("RELAYED_PYTHON", relay_server)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client reads these when it is imported, so every request comes from a new process."""
    server = Hub()
    variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    for name, value in (variables | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}).items():
        monkeypatch.setenv(name, value)
    yield server
    server.shutdown()
    server.server_close()

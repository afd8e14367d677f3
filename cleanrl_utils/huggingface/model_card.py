"""The README.md of a Hub repository: the result, and the commands that play and reproduce it."""

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import EvalResult, ModelCardData

from cleanrl_utils import SCRIPTS, config
from cleanrl_utils.envs import atari, ids
from cleanrl_utils.storage import models
from cleanrl_utils.system import markdown
from cleanrl_utils.system.console import readable
from cleanrl_utils.system.markdown import code_block, escape


def write(
    flags: dict[str, Any],
    returns: list[float],
    repo_id: str,
    algo_name: str,
    script: str | None,
    has_video: bool,
    modules: Sequence[str] = (),
    is_edited: bool = False,
) -> str:
    """`is_edited` says that the script's network, policy or environments are not those of an installed script."""
    env_id, task = flags["env_id"], "reinforcement-learning"
    result = readable(float(np.mean(returns)), float(np.std(returns)))
    metadata = ModelCardData(
        library_name="onefile-rl",
        tags=[env_id, task, "deep-reinforcement-learning"],
        model_name=algo_name,
        eval_results=[EvalResult(task, env_id, env_id, metric_type="mean_reward", metric_value=result)],
    )
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {escape(algo_name)} playing {escape(env_id)}",
        f"Trained with onefile-rl. Mean return **{result}** (standard deviation) over {len(returns)} whole episodes.",
    ]
    if ids.identify(env_id)[0] is ids.ATARI:
        rules = ids.rules(env_id) | atari.Protocol.of(flags).rules
        parts.append(escape(f"Protocol: {', '.join(f'{name} {value}' for name, value in rules.items())}."))
    if has_video:
        parts.append(f'<video controls src="https://huggingface.co/{repo_id}/resolve/main/replay.mp4"></video>')

    enjoy = ["python", "-m", "cleanrl_utils.enjoy", "--hf-repository", repo_id]
    playing = {name: flags.get(name) for name in ("env_id", "seed", *models.EVALUATION_FLAGS)}
    playing["eval_episodes"] = len(returns)
    if flags.get("env_kwargs") == models.WITHHELD:
        playing["env_kwargs"] = models.WITHHELD
    download = shlex.join(["hf", "download", repo_id, script or "", *modules, "--local-dir", "downloaded"])
    if script and (is_edited or (modules and ":" in env_id) or script.removesuffix(".py") not in SCRIPTS.values()):
        how = "With onefile-rl installed. This runs the code in this repository, so read it before the second command:"
        commands = f"{download}\n{config.command_line(enjoy, playing | {'script': f'downloaded/{script}'})}"
    else:
        how, commands = "With onefile-rl installed; this reads weights only:", config.command_line(enjoy, playing)
    parts += ["## Play", how, code_block(commands)]

    learning = config.learning_flags(flags)
    if script:
        training = learning | {"precision": flags.get("precision"), "save_model": True}
        commands = f"{download}\n{config.command_line(['python', f'downloaded/{script}'], training)}"
        parts += ["## Reproduce", "This runs the script in this repository, so read it first.", code_block(commands)]
    parts += ["## Hyperparameters", markdown.table(["Flag", "Value"], learning.items())]
    return "\n\n".join(parts) + "\n"

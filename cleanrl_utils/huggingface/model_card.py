"""The README.md of a Hub repository."""

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import EvalResult, ModelCardData

from cleanrl_utils import SCRIPTS, config
from cleanrl_utils.envs import atari, suites
from cleanrl_utils.storage import models
from cleanrl_utils.system import markdown


def write(
    flags: dict[str, Any],
    returns: list[float],
    repo_id: str,
    algo_name: str,
    script: str | None,
    has_video: bool,
    modules: Sequence[str] = (),
    edited: bool = False,
) -> str:
    env_id = str(flags["env_id"])
    result = f"{np.mean(returns):.2f} +/- {np.std(returns):.2f}"
    task = "reinforcement-learning"
    metadata = ModelCardData(
        library_name="onefile-rl",
        tags=[env_id, task, "deep-reinforcement-learning"],
        model_name=algo_name,
        eval_results=[
            EvalResult(
                task_type=task, dataset_type=env_id, dataset_name=env_id, metric_type="mean_reward", metric_value=result
            )
        ],
    )
    playing = {"hf_repository": repo_id} | {name: flags.get(name) for name in ("env_id", "seed", "eval_epsilon")}
    if flags.get("env_kwargs") == models.WITHHELD:
        playing["env_kwargs"] = models.WITHHELD
    playing["eval_episodes"] = len(returns)
    download = shlex.join(["hf", "download", repo_id, script or "", *modules, "--local-dir", "downloaded"])
    is_own = script and (edited or (modules and ":" in env_id) or script.removesuffix(".py") not in SCRIPTS.values())
    play = config.command_line(
        ["python", "-m", "cleanrl_utils.enjoy"], playing | {"script": f"downloaded/{script}" if is_own else None}
    )
    learning = config.learning_flags(flags)
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {markdown.escape(algo_name)} playing {markdown.escape(env_id)}",
        f"Trained with onefile-rl. Mean return **{result}** (standard deviation) over {len(returns)} whole episodes.",
    ]
    if suites.identify(env_id)[0] is suites.ATARI:
        rules = suites.rules(env_id) | atari.Protocol.of(flags).rules
        sections.append(
            "Protocol: " + markdown.escape(", ".join(f"{key} {value}" for key, value in rules.items())) + "."
        )
    if has_video:
        sections.append(f'<video controls src="https://huggingface.co/{repo_id}/resolve/main/replay.mp4"></video>')
    if is_own:
        how = "With onefile-rl installed. This runs the code in this repository, so read it before the second command:"
        sections += ["## Play", how, markdown.code_block(f"{download}\n{play}")]
    else:
        sections += ["## Play", "With onefile-rl installed; this reads weights only:", markdown.code_block(play)]
    if script:
        train = config.command_line(
            ["python", f"downloaded/{script}"], learning | {"precision": flags.get("precision"), "save_model": True}
        )
        how = "This runs the script in this repository, so read it first."
        if not is_own:
            how += " If its network or games were edited, give it to the command above too, with `--script`."
        sections += ["## Reproduce", how, markdown.code_block(f"{download}\n{train}")]
    sections += ["## Hyperparameters", markdown.table(["Flag", "Value"], learning.items())]
    return "\n\n".join(sections) + "\n"

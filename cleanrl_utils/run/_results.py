"""A run's results: evaluations, the model, `summary.json` and the upload. All of it happens on rank 0."""

import os
from collections.abc import Callable
from typing import Any

from cleanrl_utils import _script, config, video
from cleanrl_utils.evals import Evaluation
from cleanrl_utils.run._checkpoints import Checkpoints
from cleanrl_utils.run.tracking import Logs
from cleanrl_utils.storage import _layout, _player, models
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system import files
from cleanrl_utils.system._console import say

Evaluate = Callable[[str | None], Evaluation]  # takes the name to record a video under, or None


def log_evaluation(evaluation: Evaluation, checkpoints: Checkpoints, logs: Logs) -> None:
    step = checkpoints.count.global_step
    say(f"Evaluation at step {step:,}: {evaluation}")
    scalars = {"eval/mean_return": evaluation.mean}
    if evaluation.held_out:
        scalars |= {"eval/train_levels_return": evaluation.mean, "eval/test_levels_return": evaluation.held_out.mean}
    if step > checkpoints.evaluated_step:
        logs.scalars(scalars, step)
    checkpoints.evaluated_step = step


def model_file(folder: RunFolder, network: Any) -> bytes:
    flags = config.learning_flags(config.plain_flags(folder.args), _script.free_flags(folder.args))
    player = _player.digest(folder._sources.get(folder.script.name, b""))
    return models._serialized(network, folder.algorithm, flags, player)


def conclude(state: dict[str, Any], checkpoints: Checkpoints, logs: Logs, evaluate: Evaluate) -> None:
    folder, args = checkpoints.folder, checkpoints.folder.args
    checkpoints.save(state)
    if args.save_model or folder._models():  # an extended run must not keep an outdated model
        path, network = models.path_in(folder.path, args.exp_name), next(iter(checkpoints.parts.values()))
        _publish(folder, {path.name: model_file(folder, network)}, folder._models())
        say(f"Model: {path}")

    evaluation, video_name = None, f"{folder.name}-eval" if args.capture_video else None
    if args.save_model or args.eval_every:
        evaluation = evaluate(video_name)
        log_evaluation(evaluation, checkpoints, logs)
        for episode, score in enumerate(evaluation.returns):
            logs.scalars({"eval/episodic_return": score}, episode)
    logs.flush()
    recorded = video.newest(video.folder_of(video_name)) if evaluation and video_name else None
    _publish(folder, {_layout.REPLAY: recorded.read_bytes()} if recorded else {}, [_layout.REPLAY])

    seconds = checkpoints.metrics.seconds
    totals = {"wall_time": seconds.total(), "seconds": dict(seconds), "evaluation": evaluation and evaluation.as_dict()}
    files.write_json(folder.path / _layout.SUMMARY, config.plain_flags(checkpoints.count) | totals)
    say(f"Finished {checkpoints.count.global_step:,} steps in {seconds.total():,.0f} s.")
    if args.upload_model:
        from cleanrl_utils import huggingface

        say(f"Uploaded: {huggingface.upload_run(folder.path)}")


def _publish(folder: RunFolder, outputs: dict[str, bytes], outdated: list[str]) -> None:
    folder._publish(outputs, outdated)
    while folder.notes:
        say(folder.notes.pop(0))


def require_possible(folder: RunFolder) -> None:
    """Refuse now what would fail after hours of training."""
    args = folder.args
    if args.load_model and not folder.state:
        models.require_made_for(models.read(os.fspath(args.load_model)), folder.algorithm, args.env_id)
    if args.upload_model:
        from cleanrl_utils import huggingface

        huggingface.check_access(args.hf_entity)

"""A run's first and last weights, and its results: evaluations, `summary.json` and the upload, all on rank 0."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from cleanrl_utils import _script, config, distributed, video
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.evals import Evaluation
from cleanrl_utils.run._checkpoints import Checkpoints
from cleanrl_utils.run._history import model_file
from cleanrl_utils.run.tracking import Logs
from cleanrl_utils.storage import _layout, _player, _weights, models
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
    logs.flush()  # which follows a folder that has moved
    checkpoints.history.add(evaluation, checkpoints.network, step)


def conclude(state: dict[str, Any], checkpoints: Checkpoints, logs: Logs, evaluate: Evaluate) -> None:
    folder, args = checkpoints.folder, checkpoints.folder.args
    checkpoints.snapshot_if_due()
    checkpoints.save(state)
    if args.save_model or folder._models():  # an extended run must not keep an outdated model
        path = models.path_in(folder.path, args.exp_name)
        _publish(
            folder,
            {path.name: model_file(folder, checkpoints.network, step=checkpoints.count.global_step)},
            folder._models(),
        )
        say(f"Model: {path}")

    evaluation, video_name = None, f"{folder.name}-eval" if args.capture_video else None
    if args.save_model or args.eval_every:
        evaluation = evaluate(video_name)
        log_evaluation(evaluation, checkpoints, logs)
        checkpoints.save(state | checkpoints.results(), again=True)  # so that an extended run keeps this evaluation
        for episode, score in enumerate(evaluation.returns):
            logs.scalars({"eval/episodic_return": score}, episode)
    logs.flush()
    folder._mirror(checkpoints.history.files())
    if best := checkpoints.history.state["best"]:
        say(f"Best model: from step {best['step']:,}, with a mean return of {best['score']:.2f}")
    recorded = video.newest(video.folder_of(video_name)) if evaluation and video_name else None
    _publish(folder, {_layout.REPLAY: recorded.read_bytes()} if recorded else {}, [_layout.REPLAY])

    seconds = checkpoints.metrics.seconds
    totals = {"wall_time": seconds.total(), "seconds": dict(seconds), "evaluation": evaluation and evaluation.as_dict()}
    totals["logged_episodes"] = checkpoints.metrics.episodes
    files.write_json(folder.path / _layout.SUMMARY, config.plain_flags(checkpoints.count) | totals)
    say(f"Finished {checkpoints.count.global_step:,} steps in {seconds.total():,.0f} s.")
    if args.upload_model:
        from cleanrl_utils import huggingface

        say(f"Uploaded: {huggingface.upload_run(folder.path)}")


def _publish(folder: RunFolder, outputs: dict[str, bytes], outdated: list[str]) -> None:
    folder._publish(outputs, outdated)
    while folder.notes:
        say(folder.notes.pop(0))


@contextmanager
def _suggesting_transfer(args: Any) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        is_possible = hasattr(args, "transfer") and "not finite" not in str(error)
        raise UsageError(f"{error}" + ".\n--transfer loads the tensors that fit." * is_possible) from None


def load_model(network: nn.Module, folder: RunFolder, make_network: Any) -> str:
    """Apply `--load-model`, and say what it did. Rank 0 reads for all, since a run folder may still be training."""
    args = folder.args
    model, which = distributed.on_main(lambda: _weights.read(args.load_model))
    origin = f"Starting from {which or 'the model'} in {args.load_model}."
    if getattr(args, "transfer", False):
        return f"{origin}\n{models._transfer_into(network, model)}"
    with _suggesting_transfer(args):
        models.load_into(network, model)
        # Tensors of the same shapes can still be another network's.
        used = getattr(getattr(make_network, "__code__", None), "co_names", ())
        flags = config.learning_flags(config.plain_flags(args), ["seed", "env_id", *_script.free_flags(args)])
        others = {
            name: model.flags[name]
            for name in used
            if name in flags.keys() & model.flags and model.flags[name] != flags[name]
        }
        require(not others, f"{model.path} is from another network, made with {config.command_line([], others)}")
    theirs = None if model.path.name == _layout.STATE else models._label(model.path).get("player")
    ours = _player.digest(folder._sources.get(folder.script.name, b""))
    if theirs and ours and not _player.agree(theirs, ours):
        origin += (
            "\nwarning: that model was trained with other code for its network, policy or games than this script's."
        )
    return origin


def require_possible(folder: RunFolder) -> None:
    """Refuse now what would fail after hours of training."""
    args = folder.args
    require(args.load_model or not getattr(args, "transfer", False), "--transfer needs --load-model")
    require(args.load_model != "", "--load-model cannot be empty; name a file or a run folder, or leave the flag out")
    if args.load_model and not folder.state:
        model, _ = _weights.read(args.load_model)
        if not getattr(args, "transfer", False):
            with _suggesting_transfer(args):
                models.require_made_for(model, folder.algorithm, args.env_id)
    if getattr(args, "save_every", 0) or args.eval_every:
        files.require_writable(folder.path / _layout.SNAPSHOTS, "--run-dir")
    if args.upload_model:
        from cleanrl_utils import huggingface

        huggingface.check_access(args.hf_entity)

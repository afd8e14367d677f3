"""A trained agent, from a run folder, a model file or the Hub, built with the flags that it trained with.

A model holds no code, so a training script has to play it. `_choose_script` has the one rule for which.
"""

import contextlib
import dataclasses
import re
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils import SCRIPTS, checks, config, contract, scores, seeding
from cleanrl_utils.envs import action_masks, atari, ids, own, seeded
from cleanrl_utils.errors import EnvironmentFailed, UsageError, require
from cleanrl_utils.evals import Evaluation, act, finite_outputs, loop
from cleanrl_utils.storage import layout, migrations, models, script_code
from cleanrl_utils.storage.models import Model
from cleanrl_utils.system import console

PROTOCOL = ("env_id", "seed", "distribution_mode", "num_levels", "start_level", *atari.Protocol._fields)


def load_agent(
    source: str | Path,
    snapshot: int | str | None = None,
    script: str | Path | None = None,
    device: Any = "cpu",
    **flags: Any,
) -> "Agent":
    """`source` is a run folder, a model file, or `user/name` on the Hub. `flags` replace those that it trained with.

    The code that is run is `script`; else the run's own copy, if this account trained with it; else the installed one.
    """
    path = console.path(str(source))
    is_name = isinstance(source, str) and re.fullmatch(r"(?!runs/)\w[\w.-]*/[\w.-]+", source)
    if is_name and snapshot is None and not path.parent.exists() and path.suffix != layout.SUFFIX:
        try:
            model = on_hub(str(source))
        except UsageError as error:
            raise UsageError(f"there is no run folder at {path.absolute()}, and on the Hub: {error}") from None
    else:
        model = on_disk(path, snapshot)
    return Agent(model, script, device, flags)


class Agent:
    """`args` are its flags, and `network` is the module, in evaluation mode."""

    def __init__(self, model: Model, script: str | Path | None, device: Any, flags: dict[str, Any]) -> None:
        path, sources = _choose_script(model, script, flags.get("env_id"))
        self._own_modules = _OwnModules(dict(list(sources.items())[1:]))
        with seeding.seeded(0), self._own_modules:
            self.script = _run_script(path, sources[path.name])
            self.args = _make_args(self.script.Args, model, flags)
            with contextlib.closing(self.script.make_envs(loop.for_evaluation(self.args), [0])) as envs:
                seeding.seed_everything(model.flags.get("seed", 0))  # for what the network draws once and does not save
                self.network = models.for_playing(self.script.make_network(self.args, envs), model).to(device)
        self._space, self._device = envs.single_observation_space, device
        self._envs = _Tracked(envs)
        self._seeds: list[int] = []
        self._policy: Any = None
        self._env = getattr(envs, "envs", [None])[0]  # closed, and kept for its wrappers' conversions
        self._single_policies: dict[bool, Any] = {}  # those of `action`, by `deterministic`

    def action(self, obs: Any, deterministic: bool | None = None, action_mask: Any = None) -> Any:
        """A member of the environment's own action space, for one observation as `gym.make`'s environment gives it.

        `deterministic` defaults to `--eval-deterministic`. `action_mask` has a 1 for each legal action.
        """
        if not isinstance(self._env, own.Adapted):
            raise UsageError(
                "this agent needs its script's preprocessing, so use make_envs and act (docs/python.md). action needs "
                'an environment in own.Adapted; for a run of an earlier ppo.py, pass script="ppo.py" to load_agent'
            )
        is_fixed = self.args.eval_deterministic if deterministic is None else deterministic
        if is_fixed not in self._single_policies:
            args = dataclasses.replace(self.args, eval_deterministic=is_fixed)
            seeds = seeding.derive(args.seed, 1, "evaluation")
            self._single_policies[is_fixed] = self.script.make_policy(args, self.network, seeds)
        try:
            seen, legal = self._env.from_bare(obs, action_mask)
        except EnvironmentFailed as error:
            raise UsageError(f"agent.action was given {str(error).partition(' gave ')[2]}") from None
        require(
            legal is not None or not (getattr(self.network, "needs_masks", False) and self.args.action_masks),
            "this agent trained with action masks, and would choose illegal actions without one; "
            'pass action_mask=info["action_mask"] or env.unwrapped.action_masks()',
        )
        rows, masks = torch.tensor(seen[None], device=self._device), None if legal is None else legal[None]
        with torch.no_grad(), finite_outputs():
            (chosen,) = act(self._single_policies[is_fixed], rows, np.arange(1), np.zeros(1, bool), masks)
        return self._env.to_bare(chosen)

    def evaluate(self, episodes: int | None = None, seed: int | None = None) -> dict[str, Any]:
        """What `enjoy --json` writes. By default it repeats the run's final evaluation."""
        given = {name: value for name, value in {"eval_episodes": episodes, "seed": seed}.items() if value is not None}
        args = dataclasses.replace(self.args, **config.typed_flags(type(self.args), given))
        checks.between(args, 0, 2**32 - 1, "seed")
        return described(self.play(args), args)

    def play(self, args: Any, held_out: bool = True, **options: Any) -> Evaluation:
        """`options` are those of `loop.play`."""
        play: Any = loop.evaluate if held_out else loop.play
        with self._own_modules:
            return play(self.script, args, self.network, **options)

    def make_envs(self, seeds: list[int] | None = None) -> gym.vector.VectorEnv:
        """An environment for each seed, as in evaluation; by default, the run's own. `act` then starts afresh."""
        if seeds is None:
            seeds = seeding.derive(self.args.seed, self.args.eval_episodes, "evaluation")
        self._seeds, self._policy = list(map(int, seeds)), None
        with self._own_modules:
            envs = self.script.make_envs(loop.for_evaluation(self.args), self._seeds)
        self._envs = _Tracked(seeded(envs, self._seeds))
        return self._envs

    def act(self, obs: np.ndarray, firsts: np.ndarray | None = None) -> np.ndarray:
        """An action for each row, by the script's `make_policy`.

        `firsts` is true where a row opens an episode, which clears a memory. For the environments of `make_envs`
        it is known, and so are the legal actions.
        """
        obs, space = np.ascontiguousarray(obs), self._space
        require(
            obs.shape[1:] == space.shape and (obs.dtype == np.uint8) == (space.dtype == np.uint8),
            f"act takes a row per environment, each {space.shape} of {space.dtype}; not {obs.shape} of {obs.dtype}",
        )
        count = len(obs)
        if count != len(self._seeds):
            self._seeds, self._policy = seeding.derive(self.args.seed, count, "evaluation"), None
        if firsts is None:
            firsts = self._envs.firsts if len(self._envs.firsts) == count else np.full(count, self._policy is None)
        masks = self._envs.masks if len(self._envs.firsts) == count else None
        with torch.no_grad(), finite_outputs():
            if self._policy is None:
                self._policy = self.script.make_policy(self.args, self.network, self._seeds)
            rows = torch.tensor(obs, device=self._device)
            return act(self._policy, rows, np.arange(count), np.asarray(firsts, bool), masks)


def described(evaluation: Evaluation, args: Any) -> dict[str, Any]:
    """The episodes, with their interval, normalised score and protocol."""
    from cleanrl_utils.scores import stats  # SciPy takes seconds to import

    protocol = {name: getattr(args, name) for name in PROTOCOL if hasattr(args, name)}
    interval = stats.interval([evaluation.returns], stats.mean)
    result = evaluation.as_dict() | {"levels": evaluation.levels, "interval": interval and list(interval)} | protocol
    result["normalized_score"] = scores.normalized(evaluation.mean, args.env_id, protocol.get("distribution_mode", ""))
    if evaluation.held_out:
        result["held_out"] = described(evaluation.held_out, loop.on_held_out_levels(args))
    return result


class _Tracked(gym.vector.VectorWrapper):
    """Notes which environments have just begun an episode, and their legal actions."""

    firsts = np.zeros(0, bool)
    masks: np.ndarray | None = None

    def reset(self, **options: Any) -> Any:
        _, infos = result = self.env.reset(**options)
        self.firsts, self.masks = np.ones(self.num_envs, bool), action_masks(infos)
        return result

    def step(self, actions: Any) -> Any:
        _, _, terminations, truncations, infos = result = self.env.step(actions)
        self.firsts, self.masks = terminations | truncations, action_masks(infos)
        return result


# Finding the model


def on_disk(path: Path, snapshot: int | str | None = None) -> Model:
    """A run folder's model; or a model file, with the flags and code of its run if it still lies in that folder."""
    if path.is_dir():
        return models.of_run(path, None if snapshot is None else str(snapshot))
    require(path.exists(), f"there is no run folder or model file at {path.absolute()}")
    require(snapshot is None, "--snapshot needs --run-dir")
    model, folder = models.read(path), path.absolute().parent
    if folder.name == layout.SNAPSHOTS:
        folder = folder.parent
    with contextlib.suppress(UsageError):  # it is not a run folder
        saved = layout.read_config(folder)
        differing = {name for name, value in model.flags.items() if saved["args"].get(name) != value}
        if "env_id" in model.flags and differing <= {"total_timesteps", *models.EVALUATION_FLAGS}:
            return model.from_run(folder, saved)
    return model


def on_hub(repo_id: str, exp_name: str | None = None) -> Model:
    from cleanrl_utils import huggingface

    model = on_disk(huggingface.download(repo_id, exp_name))
    named = re.fullmatch(r".*/(.+-v\d)-\w+-seed\d+", repo_id)  # CleanRL's have the environment's id in this name only
    flags = {"env_id": named[1].replace("ALE-", "ALE/")} if named else {}
    return model._replace(flags=flags | model.flags, script=None)


# Building it


def _choose_script(model: Model, given: str | Path | None, env_id: str | None) -> tuple[Path, script_code.Sources]:
    """The first of these, with its modules:

    1. The script that the user names.
    2. The run's own copy, if this account has trained with exactly those files.
    3. The installed script, unless the model is known to need other code.
    """
    trained_on = model.flags.get("env_id", "")
    if given:
        path = console.path(str(given))
        require(path.is_file(), f"--script: there is no file {given}")
        return path, script_code.collect(path, env_id or trained_on)

    player, has_installed = model.label.get("player"), model.algorithm in SCRIPTS
    if model.script and (sources := models.sources_of(model)):
        player = script_code.player(sources[model.script.name])
        is_replaced = has_installed and player in migrations.OUTDATED_PLAYERS
        if not is_replaced and script_code.is_trusted(sources):
            return model.script, sources

    require(
        has_installed and (player is None or models.is_stock(player)),
        f"{model.path} was trained with another network, policy or environment than the installed scripts have; "
        "read the script that trained it, and pass that as --script",
    )
    require(
        env_id or ":" not in trained_on or ids.identify(trained_on)[0] is not ids.OTHER,
        f"{model.path} plays {trained_on}, which imports a module; if you trust that, give it as --env-id",
    )
    path = models.installed_script(str(model.algorithm))
    if player is None:
        print(f"This model does not say which code trained it, so {path.name} plays it; --script names another.")
    return path, {path.name: path.read_bytes()}


def _run_script(path: Path, source: bytes) -> Any:
    module = sys.modules["played_script"] = ModuleType("played_script")  # a dataclass looks its module up there
    module.__file__ = str(path.resolve())
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (ImportError, SyntaxError) as error:
        raise UsageError(f"{path} cannot be run ({error}); fix that, or name another --script") from None
    return contract.checked_script(vars(module))


class _OwnModules:
    """A context in which these versions of a script's modules are imported, with the environments that they register.

    Outside it the process has its own again, so agents that trained with different versions can play side by side.
    """

    def __init__(self, sources: script_code.Sources) -> None:
        self._names = script_code.top_level_names(sources)
        self._modules: dict[str, ModuleType] = {}  # the ones that are not in use just now
        self._specs: dict[str, Any] = {}
        # The user's own files serve while they are unedited, since an environment may read data that lies beside them.
        if sources and all(Path(name).is_file() and Path(name).read_bytes() == sources[name] for name in sources):
            self._folder = str(Path.cwd())
        else:
            self._folder = tempfile.mkdtemp()
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            script_code.write(sources, Path(self._folder))

    def __enter__(self) -> None:
        sys.path.insert(0, self._folder)
        self._swap_modules()
        self._outer_specs = dict(gym.registry)
        gym.registry.update(self._specs)

    def __exit__(self, *error: object) -> None:
        sys.path.remove(self._folder)
        self._swap_modules()
        self._specs |= {name: spec for name, spec in gym.registry.items() if spec is not self._outer_specs.get(name)}
        for name, spec in self._specs.items():  # or the user's own import would warn that it overrides them
            module = getattr(spec.entry_point, "__module__", str(spec.entry_point))
            if re.split(r"[.:]", module)[0] in self._names:
                del gym.registry[name]
        gym.registry.update(self._outer_specs)

    def _swap_modules(self) -> None:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(self._modules)
        self._modules = taken


def _make_args(args_class: type, model: Model, given: dict[str, Any]) -> Any:
    """The script's `Args`: its defaults, then the model's flags, then the given ones."""
    flags = migrations.playing_flags(model.algorithm, model.flags)
    if given.get("distribution_mode") == "exploration" or given.get("num_levels") == 0:
        flags |= {"num_levels": 0, "start_level": 0}  # Procgen then takes no range of levels, whatever the run had
    flags |= {"capture_video": False} | given
    require("env_id" in flags, f"{model.path} does not say which environment it plays; give --env-id")
    args = args_class(**config.typed_flags(args_class, flags))
    for name, value in flags.items():
        flag = config.flag(name)
        require(
            name not in given or hasattr(args, name), f"{flag} does not apply: this model's script has no such flag"
        )
        require(
            value != models.WITHHELD or name == "load_model",
            f"this model was uploaded without its {flag}; give that to enjoy, or to load_agent as {name}=",
        )
    checks.between(args, 0, 2**32 - 1, "seed")
    if "eval_epsilon" in given:
        checks.between(args, 0, 1, "eval_epsilon")
    if "max_episode_frames" in given:
        atari.Protocol.of(vars(args)).check()
    models.require_made_for(model, str(model.algorithm), args.env_id)
    models.require_our_frame_skip(model, args.env_id)
    return args

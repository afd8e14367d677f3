"""A trained agent, from a run folder, a model file or the Hub, built with the flags that it trained with."""

import dataclasses
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils import SCRIPTS, checks, config, contract, seeding
from cleanrl_utils.envs import atari, seeded, suites
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.evals import act, finite_outputs, loop
from cleanrl_utils.storage import layout, migrations, models, script_code, trust
from cleanrl_utils.system import console, files

_Found = tuple[models.Model, Path | None]  # with all that is known of its flags; and its run's copy of the script


def load_agent(
    source: str | Path,
    snapshot: int | str | None = None,
    script: str | Path | None = None,
    device: Any = "cpu",
    **flags: Any,
) -> "Agent":
    """`source` is a run folder, a model file, or `user/name` on the Hub. `flags` replace those that it trained with.

    The code that is run is `script`; else the run's own copy, if this account trained it; else the installed script.
    """
    require(torch.device(device).type != "cuda" or torch.cuda.is_available(), "there is no CUDA GPU to load it on")
    path = console.path(str(source))
    is_name = isinstance(source, str) and re.fullmatch(r"(?!runs/)\w[\w.-]*/[\w.-]+", source)
    if is_name and not path.parent.exists() and path.suffix != layout.SUFFIX:
        require(snapshot is None, f"a snapshot needs a run folder, and there is none at {path.absolute()}")
        try:
            model = _on_hub([str(source)], None)
        except UsageError as error:
            raise UsageError(f"there is no run folder at {path.absolute()}, and on the Hub: {error}") from None
        return Agent(model, None, script, device, flags)
    return Agent(*_on_disk(path, None if snapshot is None else str(snapshot)), script, device, flags)


class Agent:
    """`args` are its flags, and `network` is the module, in evaluation mode."""

    def __init__(self, model: models.Model, copy: Path | None, script: Any, device: Any, flags: dict[str, Any]) -> None:
        with seeding.seeded(0):
            self._code = script_code.Imported(*_script_for(script, model, copy, flags.get("env_id")))
            self._script = contract.checked_script(vars(self._code.module))
            self.args = _settings(self._script, model, str(model.algorithm), flags)
            with closing(self._make_envs([0])) as envs, self._code:
                seeding.seed_everything(model.flags.get("seed", 0))  # for what the network draws once and does not save
                self.network = models.for_playing(self._script.make_network(self.args, envs), model).to(device)
        self._space, self._device = envs.single_observation_space, device
        self._seeds: list[int] = []
        self._envs = _Followed(envs)

    def make_envs(self, seeds: list[int] | None = None) -> gym.vector.VectorEnv:
        """A game for each seed, as in evaluation; by default, the run's own evaluation games. `act` starts afresh."""
        if seeds is None:
            seeds = seeding.derive(self.args.seed, self.args.eval_episodes, "evaluation")
        self._seeds = [int(seed) for seed in seeds]
        self._policy: Any = None
        self._envs = _Followed(seeded(self._make_envs(self._seeds), self._seeds))
        return self._envs

    def _make_envs(self, seeds: list[int]) -> Any:
        with self._code:
            return self._script.make_envs(loop.for_evaluation(self.args), seeds)

    @torch.no_grad()
    def act(self, obs: np.ndarray, firsts: np.ndarray | None = None) -> np.ndarray:
        """An action for each game, by the script's `make_policy`.

        `firsts` is true where a game has just begun an episode, which clears a memory. For the games of `make_envs`
        it is known already.
        """
        obs = np.ascontiguousarray(obs)
        require(
            obs.shape[1:] == self._space.shape and (obs.dtype == np.uint8) == (self._space.dtype == np.uint8),
            f"act takes a row for each game, as in {(1, *self._space.shape)} of {self._space.dtype} for one; "
            f"not {obs.shape} of {obs.dtype}",
        )
        if len(obs) != len(self._seeds):
            self._seeds, self._policy = seeding.derive(self.args.seed, len(obs), "evaluation"), None
        is_new = self._policy is None
        if is_new:
            self._policy = self._script.make_policy(self.args, self.network, self._seeds)
        if firsts is None:
            firsts = self._envs.firsts if len(self._envs.firsts) == len(obs) else np.full(len(obs), is_new)
        with finite_outputs():
            return act(
                self._policy, torch.tensor(obs, device=self._device), np.arange(len(obs)), np.asarray(firsts, bool)
            )


class _Followed(gym.vector.VectorWrapper):
    """Notes which games have just begun an episode."""

    firsts = np.zeros(0, bool)

    def reset(self, **options: Any) -> Any:
        self.firsts = np.ones(self.num_envs, bool)
        return self.env.reset(**options)

    def step(self, actions: Any) -> Any:
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        self.firsts = terminations | truncations
        return obs, rewards, terminations, truncations, infos


def _on_disk(path: Path, snapshot: str | None) -> _Found:
    if path.is_dir():
        folder, model, saved = path, models.of_run(path, snapshot), layout.read_config(path)
    else:
        require(path.exists(), f"there is no run folder or model file at {path.absolute()}")
        require(snapshot is None, "--snapshot needs --run-dir")
        model, folder = models.read(path), path.absolute().parent
        if folder.name == layout.SNAPSHOTS:
            folder = folder.parent
        saved = _run_of(model, folder)
    return (model.from_run(saved), layout.script_copy(folder, saved)) if saved else (model, None)


def _run_of(model: models.Model, folder: Path) -> dict[str, Any]:
    """The configuration in `folder`, if it is that of the run that saved `model`, or of an extension of it."""
    if not (folder / layout.CONFIG).exists() or "format_version" not in files.read_json(folder / layout.CONFIG):
        return {}
    saved = layout.read_config(folder)
    differences = {name for name, value in model.flags.items() if saved["args"].get(name) != value}
    return saved if "env_id" in model.flags and differences <= {"total_timesteps", *models.EVALUATION_FLAGS} else {}


def _on_hub(repo_ids: list[str], exp_name: str | None) -> models.Model:
    """From the first of these repositories that there is."""
    from cleanrl_utils import huggingface

    repo_id, *older = repo_ids
    try:
        model_path, config_path = huggingface.download(repo_id, exp_name)
    except UsageError:
        if not older:
            raise
        print(f"There is no {repo_id}, so this tries {older[0]}.")
        return _on_hub(older, exp_name)
    model = models.read(model_path)
    if default_name := re.fullmatch(r".*/(.+-v\d)-\w+-seed\d+", repo_id):  # as CleanRL's are
        model = model._replace(flags={"env_id": default_name[1].replace("ALE-", "ALE/")} | model.flags)
    saved = config_path and _run_of(model, config_path.parent)
    return model.from_run(saved) if saved else model


def _script_for(
    given: Any, model: models.Model, copy: Path | None, env_id: str | None
) -> tuple[Path, script_code.Sources]:
    """`--script`; else the run's own copy, if this account has trained with it; else the installed one, if it fits."""
    trained_on = str(model.flags.get("env_id"))
    if given:
        path = console.path(given)
        require(path.is_file(), f"--script: there is no file {given}")
        return path, script_code.collect(path, env_id or trained_on)
    player = model.label.get("player")
    if copy and copy.is_file() and (sources := models.sources_of(model, copy)):
        source = sources[copy.name]
        has_contract = script_code.player(source, ("make_network",)) is not None
        player = script_code.player(source) if has_contract else script_code.player(source, migrations.FIRST_NAMES)
        is_outdated = not has_contract or (player in migrations.PLAYERS and model.algorithm in SCRIPTS)
        if not is_outdated and all(map(trust.is_known, script_code.signed(sources))):
            return copy, sources
    require(
        model.algorithm in SCRIPTS,
        f"{model.path} is not from an installed script; read the one that trained it, and pass that as --script",
    )
    require(
        env_id or ":" not in trained_on or suites.identify(trained_on)[0] is not suites.OTHER,
        f"{model.path} plays {trained_on}, which imports a module; if you trust that, give it as --env-id",
    )
    installed = models.installed_script(str(model.algorithm))
    require(
        player in (None, script_code.player(installed.read_bytes()), *migrations.PLAYERS),
        f"{model.path} was trained with another network, policy or games than the installed {installed.name} has; "
        "read the script that trained it, and pass that as --script",
    )
    if player is None:
        print(f"This model does not say which code trained it, so {installed.name} plays it; --script names another.")
    return installed, {installed.name: installed.read_bytes()}


def _settings(script: Any, model: models.Model, algorithm: str, given: dict[str, Any]) -> Any:
    """The script's `Args`: its defaults, then the model's flags, then the given ones."""
    names = {field.name for field in dataclasses.fields(script.Args)}
    for name in given:
        require(name in names, f"{config.flag(name)} does not apply to this model, whose script has no such flag")
    require("env_id" in model.flags | given, f"{model.path} does not say which game it plays; give --env-id")
    for name, value in (model.flags | given).items():
        require(
            value != models.WITHHELD or name == "load_model",
            f"this model was uploaded without its {config.flag(name)}; give that to enjoy, or to load_agent as {name}=",
        )
    if given.get("distribution_mode") == "exploration":  # one fixed level, whatever the run trained on
        given = {"num_levels": 0} | given
    if given.get("num_levels") == 0:
        given = {"start_level": 0} | given
    settings = script.Args(**config.typed_flags(script.Args, migrations.FLAGS | model.flags | given))
    contract.require_flags(settings, "env_id", "seed", "eval_episodes")
    checks.between(settings, 0, 2**32 - 1, "seed")
    checks.between(settings, 1, 1_000_000, "eval_episodes")
    checks.between(settings, 0, 1, *{"eval_epsilon"} & names)
    if "max_episode_frames" in given:
        atari.Protocol.of(vars(settings)).check()
    models.require_made_for(model, algorithm, settings.env_id)
    models.require_our_frame_skip(model, settings.env_id)
    return settings

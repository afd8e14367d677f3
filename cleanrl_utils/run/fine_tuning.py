"""`--load-model` and `--transfer`: the model that a run starts from."""

import contextlib
import dataclasses
import hashlib
import re
from typing import Any

import gymnasium as gym
from torch import nn

from cleanrl_utils import config, distributed, seeding
from cleanrl_utils.envs import atari, ids
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.layers import RunningNorm
from cleanrl_utils.run.parts import shapes_of
from cleanrl_utils.run.trials import Trial
from cleanrl_utils.storage import checkpoint, layout, migrations, models, plain_state, serialization


class FineTuning:
    def __init__(self, script: Any, args: Any, algorithm: str) -> None:
        """Rank 0 reads the model for all, since a run folder may still be training."""
        self._script, self._args, self._algorithm = script, args, algorithm
        self._is_transfer = getattr(args, "transfer", False)
        self._model = distributed.on_main(lambda: models.read(args.load_model))
        trained_on = str(self._model.flags.get("env_id", "" if self._is_transfer else args.env_id))
        self._is_same_env = ids.identify(trained_on) == ids.identify(args.env_id)

    def origin(self) -> str:
        """A hash of how the model was trained, apart from its seed. A report pools only runs that began alike."""
        flags, label = config.learning_flags(self._model.flags, ["seed"]), self._model.label
        flags["load_model"] = bool(flags.get("load_model"))
        if self._is_same_env:
            flags["env_id"] = "the same"
        recipe = hashlib.sha256(ascii([label.get("lineage"), *sorted(flags.items())]).encode()).hexdigest()[:8]
        return f"#{recipe}@{'best' if label.get('snapshot') == 'best' else label.get('step', 'end')}"

    def load_weights(self, network: nn.Module, envs: Any) -> list[str]:
        """Returns what it did, in words."""
        model = self._model
        notes = [f"Starting from {models.describe(model)} in {self._args.load_model}."]
        if self._is_transfer:
            has_same_actions = _actions_of(model.flags, model.algorithm) == _actions_of(vars(self._args))
            fresh = set() if has_same_actions else self._head(network, envs) | _statistics(network)
            notes.append(models.transfer_into(network, model, fresh))
            if others := self._flags_that_matter(model._replace(weights=network.state_dict()), envs):
                notes.append(f"Its weights were trained with {others}.")
            return notes
        try:
            models.require_made_for(model, self._algorithm, self._args.env_id)
            others = self._flags_that_matter(model, envs)
            require(not others, f"{model.path} is from another network, made with {others}")
            models.load_into(network, model)
        except UsageError as error:
            whole = "To load them all, repeat the flags that chose its environment and its network."
            raise UsageError(f"{error}.\n--transfer loads the tensors that fit. {whole}") from None
        plain_state.restore({"network": network}, model.label.get("attributes", {}))
        return notes

    def load_reward_statistics(self, parts: dict[str, Any]) -> None:
        """The value function has learned rewards at that scale."""
        if self._is_same_env:
            saved = distributed.on_main(self._reward_statistics)
            for name in saved.keys() & plain_state.reward_statistics(serialization.live(parts)).keys():
                if serialization.is_statistics(parts[name]):
                    vars(parts[name]).update(saved[name])
                else:
                    parts[name].load_state_dict(saved[name])

    def _reward_statistics(self) -> dict[str, Any]:
        """A model of an earlier release has none, but the checkpoint of the same step beside it does."""
        label = self._model.label
        if "reward_statistics" in label:
            return label["reward_statistics"]
        state = checkpoint.read_state(self._model.path.parent / layout.CHECKPOINT)
        is_twin = state and state["counters"]["global_step"] == label.get("step")
        return plain_state.reward_statistics_in(state) if state and is_twin else {}

    def _head(self, network: nn.Module, envs: Any) -> set[str]:
        """The tensors whose shape follows the number of actions."""
        if not isinstance(envs.single_action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.Box):
            return set()
        with seeding.seeded(0):
            wider = shapes_of(self._script.make_network(self._args, _WithOneMoreAction(envs)))
        return {name for name, shape in shapes_of(network).items() if wider.get(name) != shape}

    def _flags_that_matter(self, model: models.Model, envs: Any) -> str:
        """Those of the model's flags under which its weights compute something else, though every shape may fit."""
        script, args = self._script, self._args

        def outputs(**flags: Any) -> Any:
            with seeding.seeded(0), contextlib.suppress(UsageError):
                network = script.make_network(dataclasses.replace(args, **config.typed_flags(type(args), flags)), envs)
                models.load_into(network, model)
                return Trial(script, args, envs).outputs(network, [2])

        ours, own_outputs = config.learning_flags_of(args), outputs()
        theirs = migrations.training_flags(model.algorithm, model.flags)
        differing = {name: value for name, value in theirs.items() if ours.get(name, value) != value and name != "seed"}
        return config.command_line(
            [], {name: value for name, value in differing.items() if outputs(**{name: value}) != own_outputs}
        )


def _statistics(network: nn.Module) -> set[str]:
    """The running statistics of observations, which in another environment would take long to wear off."""
    norms = {prefix: layer for prefix, layer in network.named_modules() if isinstance(layer, RunningNorm)}
    return {f"{prefix}.{name}" for prefix, layer in norms.items() for name in layer.state_dict()}


class _WithOneMoreAction:
    def __init__(self, envs: Any) -> None:
        self._envs = envs
        space = envs.single_action_space
        self.single_action_space: gym.Space
        if isinstance(space, gym.spaces.Box):
            self.single_action_space = gym.spaces.Box(-1, 1, (space.low.size + 1,))
        elif isinstance(space, gym.spaces.MultiDiscrete):
            self.single_action_space = gym.spaces.MultiDiscrete(space.nvec + 1)
        else:
            self.single_action_space = gym.spaces.Discrete(space.n + 1)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, envs.num_envs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)


def _actions_of(flags: dict[str, Any], algorithm: str | None = None) -> object:
    """Equal for two sets of flags under which the actions are known to mean the same."""
    if "env_id" not in flags:  # a model of CleanRL's
        return ids.PROCGEN if algorithm == "ppo" else None
    suite, game = ids.identify(flags["env_id"])
    if suite is ids.ATARI:
        with atari.make_game(game, flags.get("full_action_space", False)) as env:
            meanings = env.get_wrapper_attr("get_action_meanings")()
        return meanings
    return suite if suite is ids.PROCGEN else re.sub(r"-v\d+$", "", game)

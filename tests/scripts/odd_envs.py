"""Environments as people really write them. The id of each is its class's name, as in `odd_envs:Pit-v0`."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv


class Pit(gym.Env):
    """Action 0 ends the episode with 1.5. Action 1 pays 1, then nothing for ever. One array is every observation."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def __init__(self, copy=False):
        self.state, self.show = np.zeros(2, np.float32), np.array if copy else np.asarray

    def reset(self, *, seed=None, options=None):
        self.state[:] = 1, 0
        return self.show(self.state), {}

    def step(self, action):
        is_first = bool(self.state[0])
        self.state[:] = 0, 1
        return self.show(self.state), is_first * (1.0 if action else 1.5), is_first and not action, False, {}


class Crumb(Pit):
    """One step, with a very small reward."""

    def step(self, action):
        return self.show(self.state), 2.5e-8, True, False, {}


class Side(gym.Env):
    """A quarter of an image is lit, on the left or the right, and naming the side pays 1.

    With `swap` it is in a Dict, beside a large number that says whether the two answers are swapped.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(6, 6), dtype="uint8", low=0, high=1, dark=0, lit=1, swap=False):
        self.image, self.dark, self.lit, self.swap = spaces.Box(low, high, shape, np.dtype(dtype).type), dark, lit, swap
        self.observation_space = spaces.Dict(a=spaces.Box(0, 1e4, (1,)), b=self.image) if swap else self.image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        top, right, swapped = self.np_random.integers(2, size=3)
        image, half = np.full(self.image.shape, self.dark, self.image.dtype), self.image.shape[0] // 2
        image[top * half :][:half, right * half :][:, :half] = self.lit
        self.answer = right ^ (swapped & self.swap)
        self.obs = {"a": np.float32([5000 + 100 * swapped]), "b": image} if self.swap else image
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}


class Jobs(gym.Env):
    """Order four jobs. Each costs its weight times its place, and taking one twice raises. `via` gives the mask."""

    action_space = spaces.Discrete(4, start=1)

    def __init__(self, via="info"):
        self.via, weights = via, spaces.Box(0, 1000, (4,))
        with_mask = spaces.Dict(weights=weights, action_mask=spaces.MultiBinary(4))
        self.observation_space = with_mask if via == "obs" else weights
        if via == "method":
            self.action_masks = lambda: list(self.weights > 0)

    def seen(self):
        mask = np.int8(self.weights > 0)
        obs = {"weights": self.weights, "action_mask": mask} if self.via == "obs" else self.weights
        masks = {"info": mask, "empty": 0 * mask, "indices": np.flatnonzero(mask), "additive": np.where(mask, 0, -1e9)}
        return obs, {"action_mask": masks[self.via]} if self.via in masks else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights = self.np_random.permutation(np.float32([100, 200, 400, 800]))
        return self.seen()

    def step(self, action):
        assert self.weights[action - 1], "that job is done"
        cost = self.weights[action - 1] * (5 - np.count_nonzero(self.weights))
        self.weights[action - 1] = 0
        obs, info = self.seen()
        return obs, -cost, not self.weights.any(), False, info | {"is_success": cost == 400}


class Odd(gym.Env):
    """Five steps that each pay the action, with one oddity."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 5}
    action_space = spaces.Discrete(2)

    class Words(gym.Space):
        def contains(self, x):
            return isinstance(x, str)

    def __init__(self, kind="", render_mode=None):
        self.kind, self.render_mode, self.kept, self.episodes = kind, render_mode, {}, 0
        box = spaces.Box(0, 1, (2,), np.uint8 if kind == "floats in uint8" else np.float32)
        others = {"words": spaces.Dict(place=box, order=self.Words()), "outside": spaces.Discrete(2)}
        self.observation_space = others.get(kind, box)

    def seen(self):
        late = {"nan": [0, np.nan], "infinity": [0, np.inf], "shape": [0, 0, 0]}.get(self.kind, [0.5, 0.5])
        obs = np.float32(late if self.t == 3 else [0.5, 0.5])
        return {"words": {"place": obs, "order": "go"}, "outside": 1 - self.t}.get(self.kind, obs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.episodes = 0, self.episodes + 1
        return self.seen(), {}

    def step(self, action):
        self.t += 1
        rewards = {"array": np.array([action]), "int8": np.int8(100), "nan reward": np.nan, "two rewards": np.ones(2)}
        infos = {
            "counter": {"episode": self.episodes},
            "kept": self.kept,
            "none": {"target": 3 if action else None},
            "ragged": {"legal": np.arange(2 + action)},
        }
        return self.seen(), rewards.get(self.kind, float(action)), self.t == 5, False, infos.get(self.kind, {})

    def render(self):
        rgba = np.full((21, 33, 4), (255, 128, 0, 255), np.uint8)
        rgb = rgba[..., :3]
        return {"int64": rgb.astype(int), "float": rgb / 255, "float bytes": rgb * 1.0, "rgba": rgba}[self.kind]


class LongPole(CartPoleEnv):
    """It inherits the list of render modes, and its constructor takes none."""

    def __init__(self):
        super().__init__()
        self.length = 1.0


class Rig(Odd):
    """It can be open only once at a time."""

    is_open = False

    def __init__(self):
        if Rig.is_open:
            raise RuntimeError("the rig is in use")
        super().__init__()
        Rig.is_open = True

    def close(self):
        Rig.is_open = False


class Aim(gym.Env):
    """One step. The best action is a quarter of the way along each range if the cue is 0, and otherwise three."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, low=((0, -0.01),), high=((1000, 0.01),), image=False):
        self.action_space = spaces.Box(np.float64(low), np.float64(high), dtype=np.float64)
        if image:
            self.observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = np.float32(self.np_random.integers(2, size=1))
        return self.cue, {}

    def step(self, action):
        assert action in self.action_space
        share = (action - self.action_space.low) / (self.action_space.high - self.action_space.low)
        return self.cue, -np.abs(share - 0.25 - self.cue / 2).sum(), True, False, {}


class Drawn(gym.Env):
    """Random spaces, and random members of them. It raises on an action that is outside its space."""

    def __init__(self, number):
        rng = np.random.default_rng(number)
        self.observation_space, self.action_space = random_space(rng, True), random_space(rng, False)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, (action, self.action_space)
        return self.observation_space.sample(), 1.0, False, False, {}


def random_space(rng, with_boxes, depth=0):
    shape = tuple(rng.integers(1, 5, rng.integers(1, 3)).tolist())
    match rng.choice([*["dict", "tuple"] * (depth < 2), "one", "many", "binary", *["box"] * 3 * with_boxes]):
        case "dict":
            return spaces.Dict({key: random_space(rng, with_boxes, depth + 1) for key in "ba"})
        case "tuple":
            return spaces.Tuple([random_space(rng, with_boxes, depth + 1) for _ in range(2)])
        case "one":
            return spaces.Discrete(rng.integers(1, 5), start=rng.integers(-2, 3))
        case "many":
            return spaces.MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-2, 3, shape))
        case "binary":
            return spaces.MultiBinary(shape)
    kinds = [
        (0, 255, np.uint8),
        (0, 1, np.bool_),
        (-3, 9, np.int64),
        (-1, 1, np.float32),
        (-np.inf, np.inf, np.float64),
    ]
    low, high, dtype = kinds[rng.integers(len(kinds))]
    return spaces.Box(low, high, tuple(rng.integers(1, 6, rng.integers(5)).tolist()), dtype)


for kind, limit in {Pit: 5, Side: None, Jobs: None, Odd: None, LongPole: 9, Rig: None, Aim: None, Drawn: 3}.items():
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=limit)
gym.register("Crumb-v0", Crumb)
gym.register("Counted-v0", lambda: gym.wrappers.RecordEpisodeStatistics(Odd()))
gym.register("Stacked-v0", lambda **options: gym.wrappers.FrameStackObservation(Side(**options), 2))

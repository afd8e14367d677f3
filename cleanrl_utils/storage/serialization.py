"""Copying a script's state, and writing it in the few types that load without running pickled code."""

import collections
import copy
import dataclasses
import io
import math
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.errors import UsageError

TAG = "onefile_rl_type"
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
Place = tuple[Any, ...]  # the keys that lead to a value


class Chunked:
    """The base of `ring.Ring`: state that is too large to copy, and is written in chunks beside `state.pt`."""

    count: int
    dtype: np.dtype
    oldest: Any
    read: Any
    write: Any

    @property
    def history(self) -> object:
        """A value that stays equal while items are only appended; or None, and a checksum shows what has changed."""
        return None


def _is_record(value: Any) -> bool:
    return (dataclasses.is_dataclass(value) and not isinstance(value, type)) or is_statistics(value)


def children(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key; None for any other value."""
    if isinstance(value, list | tuple | collections.deque) and not isinstance(value, torch.Size):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else vars(value) if _is_record(value) else None


def with_children(value: Any, items: dict[Any, Any]) -> Any:
    """A container like `value` that holds `items`."""
    if isinstance(value, collections.deque):
        return collections.deque(items.values(), value.maxlen)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(items.values())
    twin = copy.copy(value)
    dict.update(twin if isinstance(twin, dict) else vars(twin), items)
    return twin


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if (items := children(value)) is None:
        yield place, value
    for key, item in (items or {}).items():
        yield from leaves(item, (*place, key))


def mapped(function: Callable[[Place, Any], Any], value: Any, place: Place = ()) -> Any:
    if (items := children(value)) is None:
        return function(place, value)
    return with_children(value, {key: mapped(function, item, (*place, key)) for key, item in items.items()})


def is_statistics(value: Any) -> bool:
    """A `RunningMeanStd`, Gymnasium's or another's."""
    is_plain = not isinstance(value, type | Tensor) and not hasattr(value, "state_dict")
    return is_plain and {"mean", "var", "count"} <= getattr(value, "__dict__", {}).keys()


def live(part: Any) -> Any:
    """A part's state, not copied."""
    if hasattr(part, "state_dict"):
        return live(part.state_dict())
    return mapped(lambda _, leaf: live(leaf) if hasattr(leaf, "state_dict") else leaf, part)


def has_nan(state: Any) -> bool:
    def is_nan(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.dtype.kind in "fc" and bool(np.isnan(leaf).any())
        return bool(leaf.isnan().any()) if isinstance(leaf, Tensor) else isinstance(leaf, float) and math.isnan(leaf)

    return any(is_nan(leaf) for _, leaf in leaves(state))


def dump(value: Any) -> bytes:
    torch.save(value, content := io.BytesIO())
    return content.getvalue()


def load(content: bytes) -> Any:
    """No pickled code runs."""
    file = io.BytesIO(content)
    if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch.load does not verify checksums
        raise ValueError("wrong checksum")
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def encode(value: Any, place: Place = ()) -> Any:
    """Tensors, plain values and plain containers stay as they are. Other types become tagged dicts."""
    if type(value) in PLAIN or isinstance(value, Tensor):
        return value
    if isinstance(value, Chunked):
        return None  # its items are in chunks
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(content := io.BytesIO(), value)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {TAG: kind, "npy": torch.frombuffer(bytearray(content.getbuffer()), dtype=torch.uint8)}
    if isinstance(value, torch.Generator):
        return {TAG: "torch generator", "device": value.device, "state": value.get_state()}
    if isinstance(value, np.random.Generator):
        return {TAG: "generator", "state": encode(value.bit_generator.state, place)}
    if type(value) is set:
        return {TAG: "set", "items": encode(list(value), place)}

    if type(value) is collections.defaultdict and value.default_factory in FACTORIES.values():
        return {
            TAG: "defaultdict",
            "factory": getattr(value.default_factory, "__name__", ""),
            "items": encode(dict(value), place),
        }

    items = {key: encode(item, (*place, key)) for key, item in (children(value) or {}).items()}
    if type(value) in MAPPINGS.values() and not all(type(key) in PLAIN for key in items):
        return {
            TAG: "keys",
            "class": type(value).__name__,
            "keys": encode(list(items), place),
            "items": list(items.values()),
        }
    if type(value) in (list, tuple, *MAPPINGS.values()):
        return with_children(value, items)
    if isinstance(value, collections.deque):
        return {TAG: "deque", "maxlen": value.maxlen, "items": list(items.values())}
    if is_statistics(value):
        return {TAG: "statistics", "class": type(value).__name__, "items": items}
    if _is_record(value) or hasattr(value, "_fields"):
        fields = dict(zip(getattr(value, "_fields", items), items.values(), strict=True))
        return {TAG: "dataclass" if _is_record(value) else "namedtuple", "class": type(value).__name__, "items": fields}
    raise UsageError(
        f"a checkpoint cannot hold {'.'.join(map(str, place[1:]))}, a {type(value).__name__}; "
        "have `state_dict` give tensors, arrays, numbers and text, in dicts and lists"
    )


def decode(value: Any) -> Any:
    if (items := children(value)) is None:
        return value
    value = with_children(value, {key: decode(item) for key, item in items.items()})
    match value.get(TAG) if isinstance(value, dict) else None:
        case "array" | "scalar" as kind:
            array = np.load(io.BytesIO(value["npy"].numpy()))
            return array if kind == "array" else array[()]
        case "generator":
            kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
            bits: Any = kinds[value["state"]["bit_generator"]]()
            bits.state = value["state"]
            return np.random.Generator(bits)
        case "torch generator":
            return torch.Generator(value["device"]).set_state(value["state"])
        case "set":
            return set(value["items"])
        case "keys":
            return MAPPINGS[value.get("class", "dict")](dict(zip(value["keys"], value["items"], strict=True)))
        case "defaultdict":
            return collections.defaultdict(FACTORIES[value["factory"]], value["items"])
        case "deque":
            return collections.deque(value["items"], value["maxlen"])
        case "namedtuple":
            return _class(tuple, value["class"], lambda kind: getattr(kind, "_fields", 0) == tuple(value["items"]))(
                **value["items"]
            )
        case "dataclass" | "statistics" as kind:
            fits: Any = dataclasses.is_dataclass if kind == "dataclass" else callable
            record = object.__new__(_class(object, value["class"], fits))
            vars(record).update(value["items"])
            return record
    return value


def _class(base: Any, name: str, fits: Callable[[Any], bool]) -> Any:
    """The class of that name that the script has defined. A checkpoint never has one imported."""
    kinds = [kind for kind in type.__subclasses__(base) if kind.__name__ == name and fits(kind)]
    if not kinds:
        raise ValueError(f"it has no class {name} with the saved fields")
    return kinds[-1]

"""A digest of the code that plays a model, so that no script plays an edited copy's weights as if they were its own."""

import ast
import hashlib
from collections import defaultdict

# The project's own scripts. When their playing code changes, add the new digest and keep the old: models carry it.
STOCK = {
    *("69202c386667b6ad", "b6dec0fe7e072496", "48477e365be567ea"),  # dqn_atari.py
    *("81406a62a1d07a9b", "d5019c2df461bd80"),  # pqn_atari.py
    "74e4924cc00246ee",  # rainbow_atari.py
    *("bd682dc0247cb358", "1344d2d10f5d3fc0"),  # ppo_procgen.py
    "c9f959a3a6ad9967",  # ppo_procgen_lstm.py
}


def digest(script: bytes) -> str | None:
    """Of the three functions of the contract and all that they name in the script. None if it predates them."""
    try:
        statements = ast.parse(script).body
    except (SyntaxError, ValueError):
        return None
    definitions: dict[str, list[ast.AST]] = defaultdict(list)
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name].append(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                origin = f"{getattr(node, 'module', '')} {alias.name}"
                definitions[alias.asname or alias.name.partition(".")[0]].append(ast.Constant(origin))
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for name in _names(*(node.targets if isinstance(node, ast.Assign) else [node.target])):
                definitions[name].append(node)
    if "make_network" not in definitions:
        return None
    reached = {"make_envs", "make_network", "make_policy"}
    while more := _names(*(node for name in reached for node in definitions[name])) - reached - {"Args"}:
        reached |= more
    code = "".join(_spelled(node) for name in sorted(reached) for node in definitions[name])
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def _names(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def _spelled(node: object) -> str:
    """As `ast.dump`, but without docstrings, or the empty fields that differ between versions of Python."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.AST):
        fields = (f"{name}={_spelled(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
        return f"{type(node).__name__}({' '.join(fields)})"
    return "".join(map(_spelled, node)) if isinstance(node, list) else ascii(node)


def agree(one: str | None, other: str | None) -> bool:
    return one == other or {one, other} <= STOCK

"""The shape of the package: imports run one way, and a run loads only what it uses."""

import ast
import graphlib
import json

import pytest
from helpers import ROOT, python, words

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "cleanrl_utils").rglob("*.py")
}


@pytest.mark.quick
def test_no_module_imports_itself_by_way_of_others():
    """A package may import its own modules on demand, and they its names."""
    graph = {module: set() for module in FILES}
    for module, path in FILES.items():
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.ImportFrom) and node.module in FILES else ():
                imported = name if (name := f"{node.module}.{alias.name}") in FILES else node.module
                if node in tree.body or not imported.startswith(f"{module}."):
                    graph[module].add(imported)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


LAYERS = [
    *("errors", "system", "distributed", "seeding", "contract", "layers", "video", "envs", "storage", "config"),
    *("checks", "cli", "accelerate", "ring", "priorities", "scores", "evals", "huggingface", "agent", "run"),
    *("enjoy", "status", "benchmark", "report"),
]


@pytest.mark.quick
def test_each_part_imports_only_those_below_it():
    for module, path in FILES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) and node.module in FILES else ():
                importer, imported = module.split(".")[1], f"{node.module}.{alias.name}".split(".")[1]
                assert imported not in LAYERS or LAYERS.index(imported) <= LAYERS.index(importer), module


def test_a_plain_run_loads_no_code_for_graphs_wandb_video_models_or_uploads():
    code = "import json, sys, dqn_atari; dqn_atari.main(); print(json.dumps(list(sys.modules)))"
    loaded = set(json.loads(python("-c", code, *words("dqn")[1:], fresh=True).splitlines()[-1]))
    unused = [
        "accelerate.cuda_graphs",
        "accelerate.piecewise",
        "run.wandb_mirror",
        "video",
        "storage.models",
        "huggingface",
    ]
    assert {f"cleanrl_utils.{name}" for name in unused} <= FILES.keys() - loaded
    assert "cleanrl_utils.run" in loaded
    assert not {"wandb", "huggingface_hub", "stable_baselines3", "pandas", "scipy", "seaborn"} & loaded


def test_a_report_loads_no_torch():
    code = "import sys, cleanrl_utils.report.__main__, cleanrl_utils.status; print('torch' in sys.modules)"
    assert python("-c", code, fresh=True).strip() == "False"

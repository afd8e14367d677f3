"""Edited copies of the real scripts, made in the current folder as a user would make them."""

import re
import sys
from pathlib import Path
from types import ModuleType

from helpers import ROOT, SCRIPTS, SMALL


def load(path):
    module = sys.modules[Path(path).stem] = ModuleType(Path(path).stem)
    module.__file__ = str(Path(path).resolve())
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        exec(compile(Path(path).read_text(), module.__file__, "exec"), vars(module))
    finally:
        sys.path.pop(0)
    return module


def edited(algorithm, *edits, name="my_idea.py", source=None):
    """Each edit is the old text, which must occur once, and the new. `...` in the new text stands for the old."""
    text = source or Path(SCRIPTS[algorithm].__file__).read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, re.sub(r"(?<!, )(?<!\[)\.\.\.", lambda _, old=old: old, new))
    Path(name).write_text(text)
    script = load(name)
    script.run = lambda run_dir="run", **flags: _run(script, algorithm, run_dir, flags)
    return script


def _run(script, algorithm, run_dir, flags):
    script.train(script.Args(**SMALL[algorithm] | flags, run_dir=run_dir))
    return Path(run_dir)


def from_docs(name, *more_edits):
    """The copy that the manual calls `name`: its `cp`, the files beside it, and its diff."""
    pages = (ROOT / "docs" / "your-own-idea.md").read_text()
    (section,) = (section for section in pages.split("\n## ") if re.search(rf"cp \S+ {name}\n", section))
    for content, file in re.findall(r"```python\n(# (\S+\.py)\n.*?)```", section, re.DOTALL):
        Path(file).write_text(content)
    edits = [
        ["".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] != other) for other in "+-"]
        for hunk in re.search(r"```diff\n(.*?)```", section, re.DOTALL)[1].split("@@\n")
    ]
    (algorithm,) = (algorithm for algorithm, script in SCRIPTS.items() if f"cp {script.__name__}.py " in section)
    return edited(algorithm, *edits, *more_edits, name=name)

"""A sweep's folder: its manifest, and finding runs in it or anywhere else."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import _layout
from cleanrl_utils.system import files

MANIFEST = "sweep.json"
LOGS = "logs"


class Place(NamedTuple):
    """Where a run is, or will be."""

    path: Path
    sweep: Path | None = None
    name: str = ""  # in that sweep
    variant: Mapping[str, str] = {}  # its values of the grid's flags

    @property
    def log(self) -> Path | None:
        return self.sweep / LOGS / f"{self.name}.log" if self.sweep else None


def read_manifest(out: Path) -> dict[str, Any]:
    path = out / MANIFEST
    manifest: dict[str, Any] = {"runs": {}, "code": {}} | (files.read_json(path) if path.exists() else {})
    runs, version = manifest["runs"], manifest.get("format_version", 1)
    require(version == 1, f"{path} has format version {version}, and this release reads 1; upgrade onefile-rl")
    require(
        isinstance(runs, dict) and all(isinstance(part, dict) for part in (manifest["code"], *runs.values())),
        f"{path} is damaged (it lists no runs); it was left untouched",
    )
    return manifest


def survey(folders: Sequence[Path]) -> tuple[list[Place], list[str]]:
    """Each run that is under `folders` or is planned there, in the order of planning, and any sweep's fault."""
    for folder in folders:
        require(folder.is_dir(), f"{folder} is not a folder")
    places: dict[Path, Place] = {}
    faults: list[str] = []
    for top in folders:
        found, real_top = list(_walk(top, set())), top.resolve()
        above = [parent for parent in real_top.parents[:2] if (parent / MANIFEST).is_file()]  # of a variant or a run
        above = [parent if top.is_absolute() else Path(os.path.relpath(parent)) for parent in above]
        for sweep in above + [folder for folder, names in found if MANIFEST in names]:
            try:
                for name, run in read_manifest(sweep)["runs"].items():
                    real = (sweep / name).resolve()
                    if sweep not in above or real.is_relative_to(real_top):
                        places.setdefault(real, Place(sweep / name, sweep, name, run.get("variant", {})))
            except UsageError as error:
                faults.append(str(error))
        for folder, names in found:
            if _layout.CONFIG in names:
                places.setdefault(folder.resolve(), Place(folder))
    require(places or faults, f"there are no runs under {', '.join(map(str, folders))}")
    return list(places.values()), faults


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and its files. Links are followed, and a run's outdated results are passed over."""
    if folder.resolve() not in seen:
        seen.add(folder.resolve())
        for _, inner, names in os.walk(folder):
            yield folder, names
            for name in sorted(inner):
                if _layout.CONFIG not in names or name not in (_layout.CHECKPOINT, _layout.EARLIER):
                    yield from _walk(folder / name, seen)
            break

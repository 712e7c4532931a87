"""Each tensor's type by its name in GGUF: a plan that users keep, edit and give back."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.atomic import write_json
from moejax.checkpoints.settings import Settings, read_json
from moejax.compress.recipe import fits, gguf_names
from moejax.errors import CheckpointError, MoejaxError, require_known
from moejax.paths import local_path
from moejax.quant.encode import type_named
from moejax.roles import WeightName, is_packable

_VERSION_KEY, _VERSION = "format_version", 1


def require_plan_writable(path: Path, output: Path) -> None:
    """Before hours of work. Only another plan is ever replaced."""
    path = local_path(path)
    if not path.parent.is_dir():
        raise MoejaxError(f"cannot write {path}: there is no folder {path.parent}")
    if path.resolve() == local_path(output).resolve():
        raise MoejaxError(f"the plan and the model would both be {path}; choose another name")
    with suppress(CheckpointError):
        if not path.exists() or "token_embd.weight" in read_json(path).values:
            return
    raise MoejaxError(f"{path} exists and is not a plan, so it is not replaced; choose another name")


def write_plan(path: Path, types: Mapping[str, str]) -> None:
    write_json(local_path(path), {_VERSION_KEY: _VERSION, **types})


def _by_weight(checkpoint: Checkpoint, given: Mapping[str, str]) -> dict[WeightName, str]:
    names, types = {label: name for name, label in gguf_names(checkpoint).items()}, {}
    for label in given:
        require_known("the tensor", label, names)
    for label, name in names.items():
        if is_packable(name[1]) and label not in given:
            raise MoejaxError(f"the types lack {label}; a plan names every matrix, and tensor_types changes a few")
        try:
            types[name] = kind = type_named(given.get(label, "F32"))
        except MoejaxError as error:
            raise MoejaxError(f"for {label}, {error}") from None
        if not is_packable(name[1]) and kind != "F32":
            raise MoejaxError(f"{label} is always F32, and cannot be {kind}")
        if not fits(kind, columns := checkpoint.tensors[name].shape[-1]):
            raise MoejaxError(f"{label} cannot be {kind}: its rows of {columns} are not whole blocks")
    return types


def read_plan(checkpoint: Checkpoint, plan: Mapping[str, str] | str | os.PathLike[str]) -> dict[WeightName, str]:
    """What is always F32 may be left out, and so may the version: `json.dump(report.types)` is a plan."""
    if isinstance(plan, Mapping):
        settings = Settings(Path("types"), plan)
    elif isinstance(plan, str | os.PathLike):
        settings = read_json(local_path(plan))
    else:
        raise MoejaxError(f"types is an earlier report's `types` or a JSON file of them, not {plan!r:.60}")
    settings.require_version(_VERSION, _VERSION_KEY, default=1)
    with settings.blamed():
        return _by_weight(checkpoint, {key: value for key, value in settings.values.items() if key != _VERSION_KEY})

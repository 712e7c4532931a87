"""A run's folder, which belongs to one config, as it grows, and one set of inputs. Only process 0 writes in it."""

import glob
import json
import math
import platform
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jax
from pydantic import TypeAdapter

from moejax import __version__
from moejax.checkpoints.output import locked, on_first_process, require_unused, write_json, write_text
from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import from_first_process
from moejax.paths import names_in, refreshed
from moejax.runs import version_1
from moejax.runs.config import Point, RunConfig, as_yaml, parse_yaml
from moejax.runs.inputs import Input
from moejax.runs.layout import LENGTHS, Layout, Matching, Pair, lay_out
from moejax.runs.schema import SCHEMA, Experiment
from moejax.settings import parse_json, read_json, read_text

_MANIFEST, _RESULT, _CONFIG = "run.json", "result.json", "config.yaml"
_FORMAT_VERSION = 2  # of the whole folder, with all that its steps write
_LARGEST_RESULT = 1 << 30  # bytes. It holds a training's history, at some 500 a step
_ADVICE = "results are never overwritten, so name a new folder with output=FOLDER"
_STEP_FOLDER = re.compile(r"\d+-\w+(-\w+)*")
_LAYOUT = TypeAdapter(Layout)
Identify = Callable[[Input], dict[str, object]]


def _environment() -> dict[str, Any]:
    versions = {name: version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    devices = {"device": jax.devices()[0].device_kind, "devices": jax.device_count(), "processes": jax.process_count()}
    return {"moejax": __version__, "python": platform.python_version()} | versions | devices


class Manifest:
    def __init__(self, folder: Path) -> None:
        self._folder, self.stored = folder, read_json(folder / _MANIFEST)
        self.stored.require_version(_FORMAT_VERSION)
        self.version, self._inputs = self.stored.get("format_version", int), self.stored.get("inputs", dict)

    @property
    def has_old_defaults(self) -> bool:
        return bool(self.version == 1 or self.stored.get("old_defaults", bool, False))

    @property
    def has_old_training(self) -> bool:
        """Whether the run began with the older learning rate and packing. It did unless its manifest says otherwise."""
        return bool(self.stored.get("old_training", bool, True))

    @property
    def defaults(self) -> version_1.Defaults:
        """The defaults with which the run began, where they differ from the current ones."""
        if self.has_old_defaults:
            return version_1.DEFAULTS
        return {"finetune": version_1.DEFAULTS["finetune"]} if self.has_old_training else {}

    def as_it_began(self, config: RunConfig) -> RunConfig:
        points = [Point(swept, version_1.with_old_defaults(own, self.defaults)) for swept, own in config.points]
        return replace(config, output=str(self._folder), points=points)

    @cached_property
    def experiments(self) -> list[Experiment]:
        with suppress(ValueError, TypeError, MoejaxError):
            if found := list(map(SCHEMA.validate_python, self.stored.values.get("experiments") or ())):
                return [version_1.with_old_defaults(each, self.defaults) for each in found]
        raise self.stored.error("experiments", "is damaged")

    @cached_property
    def layout(self) -> Layout:
        if "points" not in self.stored.values:
            return lay_out(list(map(Point, self._swept_by_its_config(), self.experiments)))
        with suppress(ValueError):
            stored = {key: self.stored.values.get(key) for key in ("points", "continues", "superseded")}
            layout = _LAYOUT.validate_python(stored)
            fits = [len(point.steps) for point in layout.points] == [len(each.steps) for each in self.experiments]
            if fits and all(map(_STEP_FOLDER.fullmatch, [*layout.names, *layout.continues.values()])):
                return layout
        raise self.stored.error("points", "is damaged")

    def _swept_by_its_config(self) -> list[dict[str, Any]]:
        """Reads the sweep from config.yaml, for a manifest without points. If it was edited, points go by number."""
        count, path = len(self.experiments), self._folder / _CONFIG
        is_sweep = count > 1 or any(self._folder.glob("0-*-point0"))
        with suppress(MoejaxError, AttributeError, KeyError, TypeError):
            sweep = parse_yaml(str(path), read_text(path))[0]["sweep"]
            if is_sweep and math.prod(map(len, sweep.values())) == count:
                return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]
        return [{"point": number} if is_sweep else {} for number in range(count)]

    def is_unchanged(self, identify: Identify, old_name: str, given: Input) -> bool:
        if self.version == 1:
            return version_1.is_unchanged(self._inputs, old_name, given)
        return bool(self._inputs.get(old_name) == identify(given))

    def swept_keys(self, config: RunConfig) -> list[str]:
        return [*config.sweep, *self.layout.points[0].swept]

    @cached_property
    def begun(self) -> set[str]:
        """The steps that have left anything. Only they hold a run to its config and its inputs."""

        def has_files(folder: Path) -> bool:
            return any(name != "checkpoints" or has_files(folder / name) for name in names_in(folder))

        return {name for name in self.layout.names if name in self.layout.continues or has_files(self._folder / name)}

    def matching(self, config: RunConfig, identify: Identify, only_begun: bool = False) -> Matching:
        sweeps_meshes = any(key.partition(".")[0] == "mesh" or key == "model.memory" for key in self.swept_keys(config))
        stored, given = dict(enumerate(self.experiments)), [point.experiment for point in config.points]
        if only_begun:
            ends = self.layout.ends(self.begun).items()
            stored = {index: replace(stored[index], steps=stored[index].steps[:depth]) for index, depth in ends}
        return Matching(stored, given, not sweeps_meshes, partial(self.is_unchanged, identify))


def _steps_to_inherit(manifest: Manifest, config: RunConfig, identify: Identify) -> int:
    """How many steps can be reused from a folder whose config was this one before it moved or grew; otherwise 0."""
    own = manifest.as_it_began(config)
    whole = matching = manifest.matching(own, identify)
    if not (pairs := matching.if_grown()) and manifest.stored.get("has_grown", bool, False):
        matching = manifest.matching(own, identify, only_begun=True)  # what was added may have been a mistake
        pairs = matching.if_grown()
    if not pairs or (matching is not whole and whole.if_part()):
        return 0
    has_grown = not whole.if_part()
    if has_grown and (manifest.version == 1 or own.points != config.points):  # it would get old defaults unasked
        return 0
    for old_name, given in matching.old_names(pairs, manifest.layout.depths(manifest.begun)):
        # A checkpoint might have to be fetched to tell, so its turn comes when the run starts.
        is_checked_now = old_name != given.name or (has_grown and given.kind != "checkpoint")
        if is_checked_now and not manifest.is_unchanged(identify, old_name, given):
            return 0
    return sum(pair.shared for pair in pairs)


def with_its_folder(config: RunConfig, identify: Identify) -> RunConfig:
    """The default folder is named after the config. If that has moved or grown, this finds the folder that it had."""
    if (refreshed(config.folder) / _MANIFEST).exists():
        return Manifest(config.folder).as_it_began(config)
    if config.output:
        return config
    found, most = config, 0
    for path in sorted(config.folder.parent.glob(f"{glob.escape(config.name)}-{'?' * 8}/{_MANIFEST}")):
        with suppress(CheckpointError):  # another run's trouble is not this one's
            if (steps := _steps_to_inherit(manifest := Manifest(path.parent), config, identify)) > most:
                found, most = manifest.as_it_began(config), steps
    return found


class Claim(NamedTuple):
    own: Layout  # of the config's points
    whole: Layout  # of the folder's, which are more if the run has grown past this config


def _require_same_inputs(
    config: RunConfig, manifest: Manifest, names: list[tuple[str, Input]], identify: Identify
) -> None:
    mended = {
        file
        for _, experiment in config.points
        for step in experiment.steps
        if step.finetune and step.finetune.allow_mismatch
        for file in experiment.data_of(step).values()
    }
    for old_name, given in names:
        if given.name not in mended and not manifest.is_unchanged(identify, old_name, given):
            what = "has changed since" if old_name == given.name else f"is not what {old_name} was when"
            raise MoejaxError(f"{given.name} {what} the run in {config.folder} began; {_ADVICE}")


def _matched(manifest: Manifest, config: RunConfig, identify: Identify) -> tuple[Matching, list[Pair], bool]:
    """Pairs the folder's points with the config's, and says whether the config is only a part of the folder's."""
    whole = manifest.matching(config, identify)
    if pairs := whole.if_grown():
        return whole, pairs, False
    if pairs := whole.if_part():
        return whole, pairs, True
    begun = manifest.matching(config, identify, only_begun=True)
    if (pairs := begun.if_grown()) is not None:
        return begun, pairs, False
    # In a sweep of lengths, each is a training from the start.
    sweeps_lengths = any(key.rpartition(".")[2] in LENGTHS for key in manifest.swept_keys(config))
    if not sweeps_lengths and (pairs := begun.if_lengthened()):
        return begun, pairs, False
    raise MoejaxError(f"{config.folder} holds a run whose config differs in {whole.difference()}; {_ADVICE}")


def require_own(config: RunConfig, inputs: Collection[Input], identify: Identify) -> Claim:
    """Checks that the folder is unused, or holds more or less of this config, and that these inputs are unchanged."""
    if not (config.folder / _MANIFEST).exists():
        require_unused(config.folder)
        return Claim(layout := lay_out(config.points), layout)
    manifest = Manifest(config.folder)
    matching, pairs, is_part = _matched(manifest, config, identify)
    if manifest.version == 1 and (name := version_1.misread_data(manifest.experiments)):
        raise MoejaxError(f"the results in {config.folder} are of {name} read as prose, and not as records; {_ADVICE}")
    # A part records no inputs, so even those of steps that have not begun must be as the manifest has them.
    depths = manifest.layout.depths(set(manifest.layout.names) if is_part else manifest.begun)
    names = [(old_name, given) for old_name, given in matching.old_names(pairs, depths) if given in inputs]
    _require_same_inputs(config, manifest, names, identify)
    layout = lay_out(config.points, manifest.layout, pairs)
    return Claim(layout, manifest.layout if is_part else layout)


@contextmanager
def _holding(config: RunConfig, identities: dict[Input, Any], claim: Claim) -> Iterator[None]:
    with locked(folder := config.folder):
        if require_own(config, identities, identities.__getitem__) != claim:
            raise MoejaxError(f"another process has just changed {folder}; run this again")
        if claim.own == claim.whole:
            facts = {"format_version": _FORMAT_VERSION, "experiments": config.described(defaults=False)}
            facts |= vars(claim.own) | {"points": [point._asdict() for point in claim.own.points]}
            facts["inputs"] = {given.name: identity for given, identity in identities.items()}
            facts |= {"environment": _environment(), "old_training": False}
            if (folder / _MANIFEST).exists():
                before = Manifest(folder)
                facts["environment"] = before.stored.get("environment", dict)
                facts["has_grown"] = before.stored.get("has_grown", bool, False) or (
                    before.layout.names != claim.own.names
                )
                facts |= {"old_defaults": before.has_old_defaults, "old_training": before.has_old_training}
            write_json(folder / _MANIFEST, facts)
            write_text(folder / _CONFIG, as_yaml(config.resolved()))
        yield


def claimed(config: RunConfig, identities: dict[Input, Any], claim: Claim) -> AbstractContextManager[None]:
    """Records the config, and the inputs under their present paths. `claim` is what `require_own` gave."""
    return on_first_process(_holding(config, identities, claim))


def stored_result(step: Path) -> dict[str, Any] | None:
    """A step's result, or None until it is done."""
    path = step / _RESULT
    if not path.exists():
        return None
    result = parse_json(path, read_text(path, _LARGEST_RESULT))
    result.get("measures", dict, {})  # which checks their kind
    return dict(result.values)


def read_result(step: Path) -> dict[str, Any] | None:
    """A step's result as process 0 sees it. In a job, every process calls this."""
    result = stored_result(step) if jax.process_index() == 0 else None
    return json.loads(from_first_process(json.dumps(result).encode()))


def write_result(step: Path, result: dict[str, Any]) -> None:
    write_json(step / _RESULT, result | {"environment": _environment()})

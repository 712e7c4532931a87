"""Which folder each step of each point has, and how a config that has grown finds the steps that are done.

A config has grown if every point of the old one is the beginning of one of its own. So it may have more points, more
steps and longer trainings, and nothing else may differ but for where its files lie.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain, count
from typing import Any, NamedTuple

from moejax.digests import digest
from moejax.paths import in_bucket
from moejax.runs.config import Point
from moejax.runs.inputs import Input, inputs_of, places_in
from moejax.runs.schema import Experiment, Step, described
from moejax.training.settings import USUAL_STEPS

LENGTHS = ("steps", "epochs")  # of a training
_TRAININGS = ("finetune", "dpo", "grpo")


class Folders(NamedTuple):
    """The folders of one point's steps."""

    number: int  # in the order in which the points came to the run
    swept: dict[str, Any]
    steps: list[str]  # each is PLACE-KIND, and in a sweep ends with the first point that had it


@dataclass(frozen=True)
class Layout:
    points: list[Folders] = field(default_factory=list)
    continues: dict[str, str] = field(default_factory=dict)  # a lengthened training, and the step with its checkpoints
    superseded: list[str] = field(default_factory=list)  # such a training as it was, and any steps that were given up

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for point in self.points for name in point.steps))

    def depths(self, begun: Set[str]) -> list[int]:
        """For each point, how many steps it has up to the last that has begun."""
        return [
            max((at + 1 for at, name in enumerate(point.steps) if name in begun), default=0) for point in self.points
        ]

    def ends(self, begun: Set[str]) -> dict[int, int]:
        """The depths of just enough points to have all the steps that have begun, by their indices."""
        reached = [point.steps[:depth] for point, depth in zip(self.points, self.depths(begun), strict=True)]
        passed = {name for steps in reached for name in steps[:-1]}
        last = {steps[-1]: index for index, steps in enumerate(reached) if steps and steps[-1] not in passed}
        return {index: len(reached[index]) for index in last.values()}


def kind_of(name: str) -> str:
    return name.split("-")[1]


def _keys(experiment: Experiment) -> list[str]:
    """For each step, a digest of all that leads up to its result."""
    plain = described(experiment)
    keys = [digest([plain["model"], plain["mesh"]])]
    for step, settings in zip(experiment.steps, plain["steps"], strict=True):
        keys.append(digest([keys[-1], settings, experiment.data_of(step)]))
    return keys[1:]


class Pair(NamedTuple):
    """A point of the folder, and the point of the config that begins like it."""

    stored: int
    given: int
    shared: int  # steps
    is_lengthened: bool = False  # the training that follows those


def lay_out(points: Sequence[Point], before: Layout | None = None, pairs: Iterable[Pair] = ()) -> Layout:
    """Points share the steps that they begin with. Those that the folder has keep their names."""
    before, keys = before or Layout(), [_keys(point.experiment) for point in points]
    names, lengthened, numbers = dict[str, str](), dict[str, str](), dict[int, int]()
    for stored, given, shared, is_lengthened in pairs:
        numbers[given], _, steps = before.points[stored]
        names |= zip(keys[given][:shared], steps, strict=False)
        if is_lengthened:
            lengthened[keys[given][shared]] = steps[shared]

    taken, laid_out = {*before.names, *before.superseded}, []
    new_numbers = count(max((point.number + 1 for point in before.points), default=0))
    for index, (swept, experiment) in enumerate(points):
        number = numbers[index] if index in numbers else next(new_numbers)
        for place, (key, step) in enumerate(zip(keys[index], experiment.steps, strict=True)):
            if key not in names:
                usual = f"{place}-{step.kind}" + (f"-point{number}" if swept else "")
                names[key] = next(
                    name for name in chain([usual], (f"{usual}-{n}" for n in count(2))) if name not in taken
                )
                taken.add(names[key])
        laid_out.append(Folders(number, swept, [names[key] for key in keys[index]]))

    # Checkpoints can go on as one training only, and not if some point still needs them as they are.
    kept = set(names.values())
    heirs = {old: names[key] for key, old in lengthened.items() if old not in kept}
    continues = before.continues | {new: before.continues.get(old, old) for old, new in heirs.items()}
    return Layout(laid_out, continues, before.superseded + [name for name in before.names if name not in kept])


@dataclass(frozen=True)
class _Beginning:
    """The first steps of an experiment, with only the data that they read."""

    experiment: Experiment
    length: int
    on_any_mesh: bool

    @cached_property
    def _plain(self) -> dict[str, Any]:
        steps = self.experiment.steps[: self.length]
        data = {name: file for step in steps for name, file in self.experiment.data_of(step).items()}
        return described(replace(self.experiment, steps=steps, data=data), defaults=False)

    @cached_property
    def inputs(self) -> list[Input]:
        return inputs_of([self._plain])

    def form(self, any_length: bool = False) -> dict[str, Any]:
        """The settings to compare, without those that may change between runs, such as paths."""
        plain = deepcopy(self._plain)
        for _, holder, key in places_in(plain):
            if os.path.isabs(holder[key]) or in_bucket(holder[key]):
                holder[key] = "a path"
        if self.on_any_mesh:
            plain.pop("mesh", None)
            plain["model"].pop("memory", None)
        for settings in (step[kind] for step in plain["steps"] for kind in _TRAININGS if kind in step):
            for key in ("allow_mismatch", *(LENGTHS if any_length else ())):
                settings.pop(key, None)
        return plain


def _limits(step: Step) -> tuple[float, float]:
    """A training's limits, in steps and in epochs. Other kinds of step give zeros."""
    if step.kind not in _TRAININGS:
        return 0, 0
    return step.settings.steps or (math.inf if step.settings.epochs else USUAL_STEPS), step.settings.epochs or math.inf


def _first_difference(old: Any, new: Any) -> list[str]:
    """The keys that lead to the first value that differs."""
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)) or old == new:
        return []
    key = next(key for key in old | new if old.get(key) != new.get(key) or (key in old) != (key in new))
    return [str(key), *_first_difference(old.get(key), new.get(key))]


class Matching:
    """Pairs a folder's experiments, by their indices, with a config's.

    `is_same` says whether an input is what one of that name was.
    """

    def __init__(
        self,
        stored: Mapping[int, Experiment],
        given: Sequence[Experiment],
        on_any_mesh: bool,
        is_same: Callable[[str, Input], bool],
    ) -> None:
        self._stored, self._given = stored, dict(enumerate(given))
        self._on_any_mesh, self._is_same = on_any_mesh, is_same

    def _beginnings(self, experiments: Iterable[Experiment], length: int) -> list[_Beginning]:
        return [_Beginning(each, length, self._on_any_mesh) for each in experiments]

    def _same_inputs(self, stored: _Beginning, given: _Beginning) -> bool:
        pairs = zip(stored.inputs, given.inputs, strict=True)
        return all(old == new or self._is_same(old.name, new) for old, new in pairs)

    def _paired(self, grown: bool, any_length: bool = False) -> list[tuple[int, int]]:
        """Each point of the folder, or unless the config has `grown` each of the config, with one of the other's.

        It stops at the first that has none.
        """
        shorter, longer = (self._stored, self._given) if grown else (self._given, self._stored)

        @cache
        def by_form(length: int) -> dict[str, dict[int, _Beginning]]:
            found: dict[str, dict[int, _Beginning]] = defaultdict(dict)
            for index, beginning in zip(longer, self._beginnings(longer.values(), length), strict=True):
                found[digest(beginning.form(any_length))][index] = beginning
            return found

        pairs = list[tuple[int, int]]()
        for index, experiment in shorter.items():
            beginning = _Beginning(experiment, len(experiment.steps), self._on_any_mesh)
            if not (alike := by_form(beginning.length)[digest(beginning.form(any_length))]):
                break
            # Several differ only in their files. If none has the same, the check of the inputs will say which differs.
            order = 1 if grown else -1
            by_name = (other for other in alike if len(alike) == 1 or alike[other].inputs == beginning.inputs)
            by_content = (other for other in alike if self._same_inputs(*(beginning, alike[other])[::order]))
            del alike[other := next(chain(by_name, by_content, alike))]
            pairs.append((index, other) if grown else (other, index))
        return pairs

    def if_grown(self) -> list[Pair] | None:
        """The pairs if the config is the folder's or has grown from it, and otherwise None."""
        pairs = [Pair(old, new, len(self._stored[old].steps)) for old, new in self._paired(grown=True)]
        return pairs if len(pairs) == len(self._stored) else None

    def if_part(self) -> list[Pair] | None:
        """The pairs if the folder's run has grown from the config, and otherwise None."""
        pairs = [Pair(old, new, len(self._given[new].steps)) for old, new in self._paired(grown=False)]
        return pairs if len(pairs) == len(self._given) else None

    def if_lengthened(self) -> list[Pair] | None:
        """The pairs if the config has longer trainings. Each shares the steps before the first of those."""
        pairs = []
        for old, new in self._paired(grown=True, any_length=True):
            steps = zip(self._stored[old].steps, self._given[new].steps, strict=False)
            limits = [(_limits(before), _limits(now)) for before, now in steps]
            if any(was > now for before, after in limits for was, now in zip(before, after, strict=True)):
                return None
            shared = next((place for place, (was, now) in enumerate(limits) if was != now), len(limits))
            pairs.append(Pair(old, new, shared, is_lengthened=shared < len(limits)))
        return pairs if len(pairs) == len(self._stored) else None

    def old_names(self, pairs: Iterable[Pair], depths: Sequence[int]) -> list[tuple[str, Input]]:
        """For each input that both have, within so many steps of each stored point, the name that it had."""
        names = []
        for old, new, *_ in pairs:
            if length := min(depths[old], len(self._given[new].steps)):
                before, now = self._beginnings([self._stored[old], self._given[new]], length)
                names += [(was.name, given) for was, given in zip(before.inputs, now.inputs, strict=True)]
        return list(dict.fromkeys(names))

    def difference(self) -> str:
        """Names the first difference, for an error message. The matching must be of all the stored points."""
        first = len(self._paired(grown=True))  # of those that have no match
        if first and len(self._stored) != len(self._given):
            return "its sweep"
        both = self._stored[first], self._given[first]
        before, now = self._beginnings(both, min(len(each.steps) for each in both))
        return ".".join(_first_difference(before.form(), now.form())) or "its steps or its sweep"

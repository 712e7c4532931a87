"""Changing a config's table by dotted keys, as overrides and sweeps do."""

import copy
from collections.abc import Mapping, Sequence
from os.path import exists
from pathlib import Path
from typing import Any, get_type_hints

from moejax.errors import MoejaxError, require_known
from moejax.runs.schema import Step
from moejax.runs.yaml_text import parse_yaml

Table = dict[str, Any]
_LONGEST_KEY = 255


def _names_a_file(dotted: str) -> bool:
    return (
        dotted in ("model.source", "model.adapter", "model.tokenizer")
        or dotted.startswith("data.")
        or dotted.endswith("quantize.types")
    )


def parse_override(text: str) -> tuple[str, Any]:
    """A file that it names is found from the working folder, and not from the config's."""
    dotted, equals, given = text.partition("=")
    if not equals or not 0 < len(dotted) <= _LONGEST_KEY:
        raise MoejaxError(f"an override is KEY=VALUE, as in model.quantize=Q8_0, not {text!r:.60}")
    value, _ = parse_yaml(f"the override {dotted}", given)
    if _names_a_file(dotted) and isinstance(value, str) and exists(value):
        value = str(Path(value).absolute())
    return dotted, value


def _with_settings(step: Any) -> Any:
    """`- save` and `- save:` stand for `- save: {}`."""
    step = {step: {}} if isinstance(step, str) else step
    return {kind: {} if own is None else own for kind, own in step.items()} if isinstance(step, dict) else step


def _spelled_out(table: Table) -> Table:
    if not isinstance(table.get("steps"), list):
        return dict(table)
    return table | {"steps": list(map(_with_settings, table["steps"]))}


def _place_of(kind: str, steps: list[Any], dotted: str) -> int:
    require_known(f"in {dotted}, the step", kind, get_type_hints(Step))
    found = [place for place, step in enumerate(steps) if isinstance(step, dict) and kind in step]
    if len(found) != 1:
        raise MoejaxError(f"{dotted}: there are {len(found)} {kind} steps; name one by its place, as in steps.0.{kind}")
    return found[0]


def _with(node: Any, keys: Sequence[str], value: Any, dotted: str) -> Any:
    """A changed copy, since an alias may share the original. A step is named by its place, or by its kind."""
    if not keys:
        return value
    key: Any = int(keys[0]) if keys[0].isdecimal() else keys[0]
    node = {} if node is None else copy.copy(node)
    if isinstance(node, list) and isinstance(key, str):
        return _with(node, [str(_place_of(key, node, dotted)), *keys], value, dotted)
    if not isinstance(node, dict) and not (isinstance(node, list) and key < len(node)):
        raise MoejaxError(f"{dotted}: there is no {key!r} in {node!r:.60}")
    node[key] = _with(node[key] if isinstance(node, list) else node.get(key), keys[1:], value, dotted)
    return node


def changed(table: Table, changes: Mapping[str, Any]) -> Table:
    table = _spelled_out(table)
    for dotted, value in changes.items():
        table = _spelled_out(_with(table, dotted.split("."), value, dotted))
    return table


def require_effect(origin: Path, changes: Mapping[str, Any], swept: Sequence[Table]) -> None:
    """A step has two names, so a sweep may overwrite an override unseen. `swept` are tables that it has changed."""
    for dotted, value in changes.items():
        is_within_a_step = dotted.startswith("steps.") and dotted.count(".") > 1
        if is_within_a_step and any(changed(table, {dotted: value}) != table for table in swept):
            raise MoejaxError(f"{origin}: the sweep overwrites {dotted}; spell it as the sweep does, to take it out")

"""A training's history in its folder of checkpoints.

Each thousand steps are written once, in `history/N/`, where N steps came before them. A checkpoint holds only the steps
since, or a long training would write gigabytes of loads again every time.
"""

from pathlib import Path
from typing import Any

import numpy as np

from moejax.checkpoints.output import replacing, write_json
from moejax.errors import DAMAGED_ARRAYS, CheckpointError
from moejax.nn.config import ModelConfig
from moejax.settings import Settings, open_file, read_json
from moejax.training.history import History

HISTORY = "history.json"  # the last file of a checkpoint to be written, and so the sign that it is whole
_LOADS = "loads.npy"
_STEPS_TOGETHER = 1000


def _write_steps(folder: Path, history: History, steps: slice, more: dict[str, Any]) -> None:
    with replacing(folder / _LOADS) as file:
        np.save(file, np.stack(history._loads[steps]))
    write_json(folder / HISTORY, {"rows": history.rows[steps]} | more)


def write_history(checkpoint: Path, history: History, stored: int, position: Any) -> int:
    """`stored` steps are in `history/` already. Gives how many are now."""
    while stored + _STEPS_TOGETHER < len(history.rows):
        steps = slice(stored, stored + _STEPS_TOGETHER)
        _write_steps(checkpoint.parent / "history" / str(stored), history, steps, {})
        stored = steps.stop
    more = {"validation": history.validation, "earlier_steps": stored, "position": position}
    _write_steps(checkpoint, history, slice(stored, None), more)
    return stored


def _add_steps(history: History, folder: Path, stored: Settings, config: ModelConfig) -> None:
    if not (rows := stored.get_list("rows", dict)):
        raise stored.error("rows", "is empty")
    loads = np.zeros((len(rows), len(config.sparse_layers), config.expert_count), np.int32)
    if (folder / _LOADS).exists():  # version 1 has none
        try:
            with open_file(folder / _LOADS) as file:
                loads[:] = np.lib.format.read_array(file)
        except DAMAGED_ARRAYS:
            raise CheckpointError(f"{folder / _LOADS} is damaged") from None
    history.rows.extend(rows)
    history._loads.extend(loads)


def read_history(checkpoint: Path, config: ModelConfig) -> tuple[History, int, Any]:
    """Also gives how many of its steps are in `history/`, and the data's position."""
    latest = read_json(checkpoint / HISTORY)
    history, earlier = History(validation=latest.get_list("validation", dict, [])), latest.get("earlier_steps", int, 0)
    while len(history.rows) < earlier:
        folder = checkpoint.parent / "history" / str(len(history.rows))
        _add_steps(history, folder, read_json(folder / HISTORY), config)
    _add_steps(history, checkpoint, latest, config)
    return history, earlier, latest.get("position", dict, None)

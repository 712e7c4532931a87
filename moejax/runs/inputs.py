"""What a run reads, and how to tell that it is still the same."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.opening import open_file
from moejax.checkpoints.peft.reader import is_peft, peft_files
from moejax.checkpoints.saved.reader import ADAPTER, MANIFEST
from moejax.runs.config import SAMPLES
from moejax.runs.schema import Experiment

_PIECES, _PIECE_BYTES = 64, 1 << 16
_LEAST_STRIDE = 64 * _PIECE_BYTES  # or a model in many small files would be read whole
_BESIDE_THE_WEIGHTS = (MANIFEST, ADAPTER, "config.json")


def data_named(name: str) -> str | Path:
    """The samples are parts of Python's language reference, which comes with Python."""
    if name not in SAMPLES:
        return Path(name)
    paragraphs = list(dict.fromkeys(text for topic in sorted(topics) for text in topics[topic].split("\n\n")))
    cut = len(paragraphs) * 9 // 10
    return "\n\n".join(paragraphs[:cut] if name == "sample:train" else paragraphs[cut:])


def data_identity(name: str) -> dict[str, object]:
    if isinstance(data := data_named(name), str):
        return {"bytes": len(data.encode()), "sha256": hashlib.sha256(data.encode()).hexdigest()}
    with open_file(data) as file:
        return {"bytes": data.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}  # type: ignore[call-overload]


def _weights_identity(source: str) -> dict[str, object]:
    """From evenly spaced pieces of each file, since hashing 142 GB would take longer than loading it."""
    checkpoint = open_checkpoint(source)
    found = checkpoint.files | {checkpoint.path / name for name in _BESIDE_THE_WEIGHTS}
    paths = sorted(path for each in found for path in [each, *each.rglob("*")] if path.is_file())
    summary = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with open_file(path) as file:
            for start in range(0, size, max(_LEAST_STRIDE, size // _PIECES)):
                file.seek(start)
                summary.update(file.read(_PIECE_BYTES))
    return {"bytes": sum(path.stat().st_size for path in paths), "sha256_of_pieces": summary.hexdigest()}


def _adapter_files(name: str | None) -> list[str]:
    if name is None:
        return []
    return list(map(str, peft_files(Path(name)))) if is_peft(Path(name)) else [name]


def data_files(experiments: Iterable[Experiment]) -> list[str]:
    names: list[str | None] = []
    for each in experiments:
        own = (name for step in each.steps for name in step.files)
        names += [*each.data.values(), *_adapter_files(each.model.adapter), *own]
    return list(dict.fromkeys(filter(None, names)))


def identities(experiments: list[Experiment]) -> dict[str, dict[str, object]]:
    sources = dict.fromkeys(filter(None, (each.model.source for each in experiments)))
    found = {name: data_identity(name) for name in data_files(experiments)}
    return found | {source: _weights_identity(source) for source in sources}

"""What a run reads, and how to tell that it is still the same, wherever it lies."""

import glob
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from modulefinder import ModuleFinder
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import yaml

from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.peft.reader import is_peft, peft_files
from moejax.checkpoints.saved import ADAPTER, MANIFEST
from moejax.data.corpus import files_in, identity_of_files, names_many
from moejax.data.files import read_text
from moejax.digests import digest, files_identity
from moejax.errors import MoejaxError, require_known
from moejax.parallel.job import read_on_first_process
from moejax.paths import any_path, in_bucket
from moejax.runs.config import LARGEST_CONFIG, SAMPLES
from moejax.runs.schema import FUNCTION_KEYS, TASK_FILE
from moejax.settings import open_file

_BESIDE_THE_WEIGHTS = (
    MANIFEST, ADAPTER, "*config*.json", "tokenizer*", "*tokens*.json", "chat_template*", "vocab.json", "merges.txt",
)  # fmt: skip
_TASK_KEYS_OF_FILES = ("data_files", "data_dir", "dataset_path", "include")
_last_run: dict[str, bytes] = {}  # the user's code, by its path


class Input(NamedTuple):
    kind: str  # "checkpoint", "adapter", "task", "function" or "data"
    name: str  # an absolute path, or one that needs none, such as a hub id


class Place(NamedTuple):
    """Where an experiment, as plain data, names an input."""

    kind: str
    holder: Any
    key: str | int


def places_in(experiment: dict[str, Any]) -> Iterator[Place]:
    """Yields each place that names an input, in an order that does not depend on how the config was written."""
    model, data = experiment["model"], experiment.get("data", {})
    for key, kind in {"source": "checkpoint", "tokenizer": "checkpoint", "adapter": "adapter"}.items():
        if model.get(key) not in (None, "bytes"):
            yield Place(kind, model, key)
    yield from (Place("data", data, name) for name in sorted(data))
    for step in experiment["steps"]:
        if (step.get("quantize") or {}).get("types"):
            yield Place("data", step["quantize"], "types")
        yield from (Place("function", step[kind], key) for kind, key in FUNCTION_KEYS.items() if step.get(kind))
        tasks = (step.get("lm_eval") or {}).get("tasks", [])
        yield from (Place("task", tasks, index) for index, name in enumerate(tasks) if name.endswith(TASK_FILE))


def inputs_of(experiments: list[Any]) -> list[Input]:
    """An input for each place that names one, so some may be repeated."""
    return [Input(kind, holder[key]) for experiment in experiments for kind, holder, key in places_in(experiment)]


def data_named(name: str) -> str | Path:
    """The samples are parts of Python's language reference, which comes with Python."""
    if name not in SAMPLES:
        return any_path(name)
    paragraphs = list(dict.fromkeys(text for topic in sorted(topics) for text in topics[topic].split("\n\n")))
    cut = len(paragraphs) * 9 // 10
    return "\n\n".join(paragraphs[:cut] if name == "sample:train" else paragraphs[cut:])


def _source_of(function: str) -> Path:
    """The file of "rewards.py:name" or of "package.module:name". It is not run."""
    if (module := function.rpartition(":")[0]).endswith(".py"):
        return Path(module)
    with suppress(ImportError, ValueError):
        if (spec := find_spec(module)) and spec.origin and spec.has_location:
            return Path(spec.origin)
    raise MoejaxError(f"the module of {function} cannot be imported from a file; name one, as in own.py:function")


def _code_of(function: str) -> list[Path]:
    """The function's file, and the user's own files that it imports from beside it or from beside its package."""
    source, module = _source_of(function), function.rpartition(":")[0]
    depth = 0 if module.endswith(".py") else module.count(".") + (source.stem == "__init__")
    if (home := source.parents[depth]).name in ("site-packages", "dist-packages"):
        return [source]
    finder = ModuleFinder([str(home)], excludes=["moejax"])
    with suppress(OSError, SyntaxError, ValueError, ImportError, AttributeError):  # running it will say what is wrong
        finder.run_script(str(source)) if module.endswith(".py") else finder.import_hook(module)
    imported = {Path(name) for each in finder.modules.values() if (name := getattr(each, "__file__", None))}
    return [source, *sorted(path for path in imported - {source} if path.is_file())]


def _forget_if_changed(paths: Iterable[Path]) -> None:
    """In a notebook, Python would go on with the code that it imported for an earlier run."""
    now = {str(path): path.read_bytes() for path in paths}
    changed = {path for path, code in now.items() if _last_run.get(path, code) != code}
    for name, module in list(sys.modules.items()) if changed else ():
        if getattr(module, "__dict__", {}).get("__file__") in now:
            del sys.modules[name]
    _last_run.update(now)


def function_named(function: str) -> Callable[..., Any]:
    """This runs the user's file or module. As with `python FILE`, a file may import those beside it."""
    module, _, name = function.rpartition(":")
    _forget_if_changed(_code_of(function))
    if not module.endswith(".py"):
        names = vars(import_module(module))
    else:
        sys.path.insert(0, home := os.path.dirname(module))
        try:
            names = runpy.run_path(module)
        finally:
            sys.path.remove(home)
    require_known(f"in {module}, the function", name, [key for key, value in names.items() if callable(value)])
    return names[name]


def _files_in(paths: Iterable[Path]) -> list[Path]:
    return sorted({path for each in paths for path in [each, *each.rglob("*")] if path.is_file()})


def adapter_files(path: Path) -> list[Path]:
    return list(peft_files(path)) if is_peft(path) else [path]


def checkpoint_files(source: str, beside: tuple[str, ...] = _BESIDE_THE_WEIGHTS) -> list[Path]:
    checkpoint = open_checkpoint(source)
    found = checkpoint.files | {path.absolute() for pattern in beside for path in checkpoint.path.glob(pattern)}
    return _files_in(found)


def _named_in_task(node: yaml.Node | None, names_files: bool = False) -> Iterator[str]:
    """The files, folders and patterns that an lm-eval task names: its data, functions and included tasks."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield from _named_in_task(value, names_files or key.value in _TASK_KEYS_OF_FILES)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _named_in_task(item, names_files)
    elif node and node.tag == "!function":
        yield f"{node.value.rpartition('.')[0]}.py"
    elif node and names_files and node.value:
        yield node.value


def _task_files(task: Path) -> list[Path]:
    """The task's file and all the files that it names, relative to its own folder or to the working one."""
    found = {task: None}
    for path in (queue := [task]):  # which grows
        try:
            names = list(_named_in_task(yaml.compose(read_text(path, LARGEST_CONFIG))))
        except (yaml.YAMLError, RecursionError):
            continue  # lm-eval will say what is wrong
        for name, home in product(names, (path.parent, Path.cwd())):
            matches = glob.glob(name, root_dir=home, recursive=True)
            for file in _files_in(Path(os.path.normpath(home / match)) for match in matches):
                queue += [file] if file.suffix in TASK_FILE and file not in found else []
                found[file] = None
    return list(found)


def _from_first_process(identify: Callable[[], dict[str, object]]) -> dict[str, object]:
    return dict(json.loads(read_on_first_process(lambda: json.dumps(identify()).encode())))


def identity_of(given: Input) -> dict[str, object]:
    """In a job, every process calls this, and only the first reads the files."""
    if given.name in SAMPLES:
        text = str(data_named(given.name))
        return {"bytes": len(text.encode()), "digest": digest(text)}
    if given.kind == "data" and (in_bucket(given.name) or names_many(Path(given.name))):
        return _from_first_process(lambda: identity_of_files(files_in([given.name])))
    if given.kind == "checkpoint":
        paths = checkpoint_files(given.name)
    elif given.kind == "function":
        paths = _code_of(given.name)
    elif given.kind == "adapter":
        paths = adapter_files(Path(given.name))
    else:
        paths = _task_files(Path(given.name)) if given.kind == "task" else [Path(given.name)]
    for path in paths:
        with open_file(path):  # on every process, so that all of them say what is missing
            pass
    identity = _from_first_process(lambda: files_identity(paths))
    return identity | {"name": given.name.rpartition(":")[2]} if given.kind == "function" else identity

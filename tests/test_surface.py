"""What is public, as `surface.txt` lists it. A later release may add to that list, and may change or remove nothing."""

import inspect
import re
from dataclasses import is_dataclass
from pathlib import Path
from typing import get_args

import moejax
from docs.generate import PUBLIC_MEMBERS, pages, signature
from moejax import cli
from moejax.api.prompts import make_request
from moejax.api.training import StepReport
from moejax.checkpoints.imatrix_file import Entry
from moejax.checkpoints.selection import ALIASES
from moejax.compress.to_gguf import TensorReport
from moejax.decoder import Output
from moejax.display.markup import View
from moejax.harness import MoejaxLM
from moejax.inference.generation import Generation
from moejax.inference.sampling import Sampling
from moejax.nn.context import At
from moejax.nn.points import POINTS
from moejax.runs.config import RUN_KEYS
from moejax.runs.schema import Experiment, keys_of
from moejax.server.app import make_app, make_service
from moejax.server.protocol import ChatBody, CompletionBody
from moejax.training.history import History
from moejax.training.own_loop import Tokens
from moejax.training.settings import DpoTraining, GrpoTraining, Training

ROOT = Path(__file__).parents[1]
MADE_BY_USERS = (moejax.ModelConfig, moejax.RouterConfig, moejax.DeltaNet, moejax.Yarn, moejax.Inputs, moejax.Stream)
ONLY_RETURNED = (Generation, Output, At, History, StepReport, Tokens, View, TensorReport, Entry)
OPERATORS = ("__getitem__", "__add__", "__next__")


def members(name, thing):
    kind = thing if inspect.isclass(thing) else type(thing)
    for member in dict.fromkeys([*inspect.get_annotations(kind), *vars(kind), *vars(thing)]):
        if member in OPERATORS:
            yield f"{name}.{member}"
        elif not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isroutine(value) and callable(value) else ''}"


def modules_names(module):
    for name in module.__all__:
        thing = getattr(module, name)
        made = name not in ("Block", "Context", "Decoder")
        called = thing if name in ("register", "ExpertChoice", "Family") else thing.__init__
        yield f"{module.__name__}.{name}{signature(called) if made else ''}"
        called = ["__call__"] if module is moejax.nn and made and name != "ExpertChoice" else []
        for member in [*called, *PUBLIC_MEMBERS.get(name, ())]:
            yield f"{name}.{member}{signature(getattr(thing, member))}"


def python_names(lm):
    for name in moejax.__all__:
        thing = getattr(moejax, name)
        if inspect.ismodule(thing):
            yield from modules_names(thing)
            continue
        called = inspect.isfunction(thing) or thing in MADE_BY_USERS
        yield f"moejax.{name}{signature(thing) if called else ''}"
        if inspect.isclass(thing):
            yield from members(name, thing)
    for kind in ONLY_RETURNED:
        yield from members(kind.__name__, kind)
    yield from members("tokenizer", lm.tokenizer)
    yield from (f"model{signature(lm.model.__call__)}", f"model.embed{signature(lm.model.embed)}")
    yield f"moejax.harness.MoejaxLM{signature(MoejaxLM)}"
    for name, holder in [("generate", make_request), ("generate", Sampling), ("finetune", Training)]:
        for each in inspect.signature(holder).parameters.values():
            if each.default is not each.empty:
                yield f"setting of {name}: {each.name}={each.default!r}"
    for name, holder in [("dpo", DpoTraining), ("grpo", GrpoTraining)]:
        for setting in inspect.get_annotations(holder):
            yield f"setting of {name}: {setting}={getattr(holder, setting)!r}"


def commands():
    for name in (name for name in cli.app if not name.startswith("-")):
        arguments = cli.app[name].assemble_argument_collection(default_parameter=cli.app.default_parameter)
        yield " ".join(["moejax", name, *(spelling for each in arguments if each.show for spelling in each.names)])


def config_keys(kind, prefix):
    if not is_dataclass(kind):
        for option in get_args(kind):
            yield from config_keys(option, prefix)
    elif kind not in MADE_BY_USERS:
        hints = keys_of(kind)
        yield f"{prefix}: {' '.join([*hints, *RUN_KEYS] if kind is Experiment else hints)}"
        for key, hint in hints.items():
            yield from config_keys(hint, f"{prefix}.{key}")


def routes(lm):
    paths = make_app(make_service(lm, 1, 1), lm.tokenizer, ["name"], None).openapi()["paths"]
    bodies = {"/v1/completions": CompletionBody.model_fields, "/v1/chat/completions": ChatBody.model_fields}
    for path, methods in paths.items():
        yield " ".join([*map(str.upper, methods), path, *bodies.get(path, ())])


def words():
    source = "".join(path.read_text() for path in sorted(ROOT.glob("moejax/**/*.py")))
    yield "variables: " + " ".join(sorted(set(re.findall(r'"(MOEJAX_\w+)"', source))))
    yield "points: " + " ".join(POINTS)
    yield "aliases: " + " ".join(ALIASES)


def test_the_surface_is_as_listed(lm):
    found = [*python_names(lm), *commands(), *config_keys(Experiment, "config"), *routes(lm), *words()]
    assert found == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_the_reference_is_what_the_docstrings_say():
    for path, text in pages().items():
        assert path.read_text() == text, "run python -m docs.generate"


def test_every_public_name_is_in_the_manual():
    manual = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    code = " ".join(re.findall(r"```.*?```|`[^`]+`|### [\w.]+\n", manual, re.DOTALL))
    listed = Path(__file__).with_name("surface.txt").read_text()
    listed = re.sub(r"=('[^']*'|[^\s,)]+)|^(setting of|variables:|points:|aliases:|GET|POST)", "", listed, flags=re.M)
    name = r"(?:--|/)?[A-Za-z][\w/-]*"
    assert (
        set(re.findall(name, re.sub("|".join([*OPERATORS, "__call__"]), "", listed))) - set(re.findall(name, code))
        == set()
    )

"""Writes reference.md and commands.md from the docstrings: python -m docs.generate"""

import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cyclopts
import docstring_parser

import moejax
from moejax import cli
from moejax.api.training import StepReport
from moejax.checkpoints.imatrix_file import Entry
from moejax.compress.to_gguf import TensorReport
from moejax.display.markup import View
from moejax.harness import MoejaxLM
from moejax.inference.generation import Generation
from moejax.nn.context import At
from moejax.text import Tokenizer
from moejax.training.history import History
from moejax.training.own_loop import Tokens

_REFERENCE = """# Reference

This page is made from the docstrings, so `help()` shows the same. It is the whole public interface, together with the
[commands](commands.md), [config keys](runs.md#keys) and [routes](serving.md#the-server). A program that uses only these
keeps working in later releases."""
_COMMANDS = """# Commands

This page is made from the same text as `moejax COMMAND --help`. What several commands share is described once."""

# Users receive these, but do not import them.
_RETURNED = {
    kind.__name__: kind for kind in (At, Entry, Generation, History, StepReport, TensorReport, Tokenizer, Tokens, View)
}
_SECTIONS = {
    "Loading": "load init balance_experts",
    "The model": "LanguageModel Tokenizer Completion Generation Inputs",
    "Looking inside": "Trace View At expert_stats ExpertStats expert_contexts ExpertContexts logit_lens LogitLens "
    "compare Comparison",
    "Training": "finetune dpo grpo Stream History StepReport Tokens",
    "Quantizing": "quantize QuantizeReport TensorReport imatrix Imatrix Entry rounded",
    "Runs and evaluation": "run RunResults harness.MoejaxLM",
    "Configs": "ModelConfig RouterConfig Yarn DeltaNet HyperConnections Indexer NGrams SlidingWindow "
    "ClampedSwiGLU Latents",
    "Building blocks": " ".join(f"nn.{name}" for name in moejax.nn.__all__),
    "Families": " ".join(f"models.{name}" for name in moejax.models.__all__),
    "Errors": "MoejaxError CheckpointError BackendError",
}
# Of the classes in `nn` and `models`, only these members are public, besides `__call__` of a block.
PUBLIC_MEMBERS = {
    "Attention": ["attend"],
    "Block": ["from_module"],
    "Context": ["tap"],
    "Decoder": ["unembed", "tied_head"],
    "Qwen3MoeModel": ["make_layer"],
    "SparseMoE": ["select_experts"],
}
_WITHOUT_SIGNATURE = ("nn.Block", "nn.Context", "nn.ExpertChoice", "models.Decoder")


def signature(function: Any) -> str:
    """Without annotations or private parameters."""
    parameters = inspect.signature(function).parameters.values()
    shown = [each.replace(annotation=each.empty) for each in parameters if each.name != "self" and each.name[0] != "_"]
    return str(inspect.Signature(shown))


def _find(name: str) -> Any:
    if name == "harness.MoejaxLM":
        return MoejaxLM
    module, _, own = name.rpartition(".")
    return _RETURNED.get(name) or getattr(getattr(moejax, module) if module else moejax, own)


def _described(thing: Any) -> Iterator[str]:
    """The paragraphs of a docstring, and then a list of its arguments or attributes."""
    parsed = docstring_parser.parse(inspect.getdoc(thing) or "", docstring_parser.Style.GOOGLE)
    if not parsed.description:
        raise ValueError(f"{thing} has no docstring")
    yield " ".join(parsed.description.split())
    if parsed.params:
        yield "\n".join(f"- `{each.arg_name}`: {' '.join((each.description or '').split())}" for each in parsed.params)


def _members(name: str, kind: type) -> dict[str, Any]:
    if "." in name:
        of_lm_model = ["__call__", "embed"] if kind is moejax.models.Decoder else []
        return {member: getattr(kind, member) for member in [*of_lm_model, *PUBLIC_MEMBERS.get(kind.__name__, ())]}
    own = {member: inspect.getattr_static(kind, member) for member in vars(kind) if not member.startswith("_")}
    wanted = (member for member, value in own.items() if isinstance(value, property) or inspect.isroutine(value))
    return {member: getattr(kind, member) for member in wanted}


def _entry(name: str) -> Iterator[str]:
    thing = _find(name)
    yield f"### {name}"
    if not inspect.isclass(thing):
        yield f"`moejax.{name}{signature(thing)}`"
    elif "." in name and name not in _WITHOUT_SIGNATURE:
        is_block = issubclass(thing, moejax.nn.Block) and name.startswith("nn.")
        called = f", called with `{signature(thing.__call__)}`" if is_block else ""
        yield f"`moejax.{name}{signature(thing.__init__)}`{called}"
    yield from _described(thing)
    if not inspect.isclass(thing):
        return
    short = []
    for member, value in _members(name, thing).items():
        call = f"`{member}{signature(value) if callable(value) else ''}`"
        text, *arguments = _described(value)
        if thing is moejax.LanguageModel and callable(value):  # these are long, and the guides link to them
            if short:
                yield "\n".join(short)
                short = []
            yield from (f"#### {name}.{member}", call, text, *arguments)
        else:
            short.append("\n".join([f"- {call}: {text}", *(each.replace("- `", "  - `") for each in arguments)]))
    yield "\n".join(short)


def reference() -> Iterator[str]:
    yield _REFERENCE
    for title, names in _SECTIONS.items():
        yield f"## {title}"
        for name in names.split():
            yield from _entry(name)


def _flag_list(arguments: Iterable[cyclopts.Argument]) -> str:
    return "\n".join(
        f"- {', '.join(f'`{name}`' for name in each.names)}: {' '.join((each.parameter.help or '').split())}"
        for each in arguments
    )


def commands() -> Iterator[str]:
    yield _COMMANDS
    shared: dict[str, dict[str, cyclopts.Argument]] = {}
    described: set[str] = set()
    for name in (name for name in cli.app if not name.startswith("-")):
        command = cli.app[name]
        arguments = command.assemble_argument_collection(
            default_parameter=cli.app.default_parameter, parse_docstring=True
        )
        own, others = [], []
        for argument in (each for each in arguments if each.show):
            group = argument.parameter.group[0].name
            if group not in ("Arguments", "Parameters"):
                shared.setdefault(group, {})[argument.name] = argument
                others.append(f"[{group}](#{group.lower().replace(' ', '-')})")
            elif (line := _flag_list([argument])) in described:
                others.append(f"`{argument.name}`")
            else:
                own.append(argument)
                described.add(line)
        yield f"## moejax {name}"
        yield f"{next(_described(command.default_command))} It also takes: {', '.join(dict.fromkeys(others))}."
        yield _flag_list(own)
    for group, members in shared.items():
        yield f"## {group}"
        yield _flag_list(members.values())


def pages() -> dict[Path, str]:
    made = {"reference.md": reference(), "commands.md": commands()}
    return {Path(__file__).with_name(name): "\n\n".join(filter(None, parts)) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)

"""Flags that several commands share."""

import json
import os
import pkgutil
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from moejax.errors import MoejaxError

if TYPE_CHECKING:
    from moejax import LanguageModel

Text = Annotated[str, Parameter(allow_leading_hyphen=True)]
Model = Annotated[
    str,
    Parameter(help="A GGUF file, a Hugging Face or saved folder, a hub id, REPO:Q4_K_M, or an alias: 30b, 3.5-35b..."),
]
Backend = Literal["auto", "reference", "cpu", "gpu", "tpu"]
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object.")]


def given(flags: Any) -> dict[str, Any]:
    """The flags that were set. The library has the defaults of the others."""
    return {name: value for name, value in asdict(flags).items() if value is not None}


def parse_mesh(text: str) -> dict[str, int] | str:
    if text == "auto":
        return text
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*(\d{1,9})\s*", item) for item in text.split(",")]
    sizes = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(sizes) < len(pairs):
        raise MoejaxError(f"--mesh names each axis once, as in expert=4 or data=2,expert=4, not {text!r:.60}")
    return sizes


def parse_variables(assignments: list[str]) -> dict[str, Any]:
    """A value is JSON, or Python's True, False or None, or else text."""
    variables = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or not name.isidentifier() or name in variables:
            raise MoejaxError(
                f"--template names each variable once, as in reasoning_effort=low, not {assignment!r:.60}"
            )
        try:
            variables[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            variables[name] = text
    return variables


def _parse_swap(text: str) -> tuple[str, Any]:
    """The module is looked for in the working directory too, as by `python -m`."""
    pattern, _, name = text.rpartition("=")
    if not pattern or ":" not in name:
        raise MoejaxError(f"--swap takes PATTERN=MODULE:NAME, as in 'mlp$=my_blocks:Gained', not {text!r:.80}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pattern, pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise MoejaxError(f"--swap cannot import {name}: {error}") from error


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class Loading:
    quantize: str | None = None
    "Pack a float checkpoint as it loads, with a preset that needs no imatrix, such as Q8_0 or Q4_K_M."
    backend: Backend = "auto"
    "The kernels to use. One asked for by name never falls back."
    dtype: Literal["float32", "bfloat16"] | None = None
    "Of activations. Default: float32 on a CPU, bfloat16 on an accelerator."
    memory: str | None = None
    "The most that weights may take on each device, such as 8GB. Other experts are offloaded. Default: what fits."
    mesh: str | None = None
    "Such as expert=4 or data=2,expert=4, or auto for all devices. Default: one device; with several hosts, auto."
    adapter: list[str] | None = None
    "A LoRA adapter: llama.cpp's GGUF file, or PEFT's folder. `serve` also takes several, each as NAME=PATH."
    allow_mismatch: bool = False
    "Use an adapter that was made for another model; and in imatrix, merge files of other models."
    swap: list[str] | None = None
    "PATTERN=MODULE:NAME, to put a module of your own at each path that matches. May be repeated."
    mmproj: Path | None = None
    "llama.cpp's file of encoders. Default: those in the checkpoint, or the file beside it."
    context: int | None = None
    "The most tokens in a sequence. For perplexity and imatrix, the size of a chunk (default 512)."
    experts_per_token: int | None = None
    "Override the model's own number."
    fused: Annotated[bool, Parameter(negative="--no-fused")] = True
    "Run each feed-forward layer as one operation."
    fused_max_width: int | None = None
    "Wider layers run unfused. Default: 8192."

    def load(self, model: str) -> "LanguageModel":
        from moejax import load
        from moejax.parallel.job import default_mesh

        mesh = default_mesh() if self.mesh is None else parse_mesh(self.mesh)
        keywords: dict[str, Any] = given(self) | {"mesh": mesh}
        if self.adapter:
            if len(self.adapter) > 1:
                raise MoejaxError("a model takes one --adapter; `serve` takes several, each as NAME=PATH")
            (keywords["adapter"],) = self.adapter
        if self.swap:
            keywords["swap"] = dict(map(_parse_swap, self.swap))
        return load(model, **keywords)


Draft = Annotated[
    str,
    Parameter(
        group="Reply",
        help="Guesses for speculative decoding: auto, lookup, head, none, or a smaller MODEL with the same tokenizer.",
    ),
]


def draft_for(draft: str, loading: Loading) -> Any:
    """A draft model takes the main one's backend, and is otherwise loaded as it is, on one device."""
    if draft in ("auto", "lookup", "head", "none"):
        return None if draft == "none" else draft
    from moejax import load

    try:
        return load(draft, backend=loading.backend)
    except MoejaxError as error:
        raise MoejaxError(f"--draft takes auto, lookup, head, none or a model: {error}") from None


@Parameter(name="*", group="Reply")
@dataclass(frozen=True, kw_only=True)
class Reply:
    max_tokens: int | None = None
    "The longest reply. If the checkpoint has none: the context, or 1024 for raw text without reasoning."
    temperature: float | None = None
    "0 is greedy. If the checkpoint has none: 0.7."
    top_k: int | None = None
    "0 is off. If the checkpoint has none: 20."
    top_p: float | None = None
    "1 is off. If the checkpoint has none: 0.8."
    min_p: float | None = None
    "Drop tokens less likely than this share of the best."
    repetition_penalty: float | None = None
    "Divides the logits of tokens in the prompt or reply."
    presence_penalty: float | None = None
    "Subtracted for tokens in the reply."
    frequency_penalty: float | None = None
    "Subtracted for each time a token is in the reply."
    seed: int | None = None
    "Makes sampling repeatable."
    stop: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    "End the reply before this text. May be repeated."
    ignore_unsupported: bool | None = None
    "Generate without those of the checkpoint's settings that moejax cannot apply."
    enable_thinking: Annotated[bool | None, Parameter(name="--thinking", negative="--no-thinking")] = None
    "Whether a model that has the switch thinks before it answers. Default: its chat template decides."
    template: list[str] | None = None
    "NAME=VALUE, a variable for the chat template, such as reasoning_effort=low. May be repeated."

    def settings(self) -> dict[str, Any]:
        return given(self) | ({"template": parse_variables(self.template)} if self.template else {})


@Parameter(name="*", group="Media")
@dataclass(frozen=True, kw_only=True)
class Sizes:
    max_pixels: int | None = None
    "The most in an image or a frame. A token is 1,024. Default: 2,097,152 for an image, 786,432 for a frame."
    fps: float | None = None
    "Frames taken from each second of a video. Default: 2."

    def settings(self) -> dict[str, Any]:
        from moejax.media.preparing import require_sizes

        require_sizes(self.max_pixels, self.fps)
        return given(self)


@Parameter(name="*", group="Media")
@dataclass(frozen=True, kw_only=True)
class Attachments:
    image: list[str] | None = None
    "A file that comes before the prompt. May be repeated."
    video: list[str] | None = None
    "Likewise, after any images. Its sound is not used."
    audio: list[str] | None = None
    "Likewise, after any videos."

    def parts(self) -> list[dict[str, Any]]:
        """A missing file is found before the model loads."""
        parts = [{"type": kind, kind: name} for kind, names in asdict(self).items() for name in names or ()]
        for part in parts:
            if not os.path.isfile(os.path.expanduser(name := part[part["type"]])):
                hint = "; no URL is fetched" if "://" in name else ""
                raise MoejaxError(f"--{part['type']} {name!r:.200} is not a file{hint}")
        return parts


def print_json(result: dict[str, Any], lm: "LanguageModel") -> None:
    print(json.dumps(result | {"kernels": lm.kernels, "expert_paths": lm.expert_paths}))

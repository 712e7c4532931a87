"""What a config may say. A field's meaning is that of the Python argument with its name."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import Field, TypeAdapter

from moejax.api.quantizing import CALIBRATION_TOKENS
from moejax.compress.recipe import preset_named, require_one_request
from moejax.errors import MoejaxError, require_known
from moejax.nn.config import ModelConfig
from moejax.parallel.mesh import axis_sizes
from moejax.sizes import parse_size
from moejax.training.settings import DpoTraining, GrpoTraining, Training

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(gt=0)]
Function = Annotated[str, Field(pattern=r"^.+:\w+$")]  # "own.py:function" or "package.module:function"
Pairs = list[tuple[int, int]]
CONFIG_VERSION = 1
TASK_FILE = (".yaml", ".yml")
FUNCTION_KEYS = {"grpo": "reward", "python": "call"}  # by the kind of step, the setting that names the user's code


@dataclass(frozen=True, kw_only=True)
class Model:
    source: str | None = None
    quantize: str | None = None
    adapter: str | None = None
    allow_mismatch: bool = False  # of the adapter and the source
    context: Count | None = None
    memory: str | None = None
    init: ModelConfig | None = None  # random weights, in place of a source
    tokenizer: str = "bytes"  # for `init`
    seed: int = 0
    backend: Literal["auto", "reference", "cpu", "gpu", "tpu"] = "auto"
    dtype: Literal["float32", "bfloat16"] | None = None

    def __post_init__(self) -> None:
        if (self.source is None) == (self.init is None):
            raise MoejaxError("the model needs either a source or init")
        if self.init and (self.quantize or self.adapter or self.context or self.memory):
            raise MoejaxError("a model from init takes no quantize, adapter, context or memory")
        if self.source and (self.tokenizer, self.seed) != (Model.tokenizer, Model.seed):
            raise MoejaxError("a model's tokenizer and seed go only with init")
        if self.quantize:
            preset_named(self.quantize)
        if self.memory is not None:
            parse_size("memory", self.memory)


@dataclass(frozen=True, kw_only=True)
class OnText:
    data: str
    context: Count | None = None
    chunks: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Route:
    experts_per_token: Count | dict[int, Count] | None = None
    top_p: Share | None = None
    bias: list[tuple[int, int, float]] | None = None  # layer, expert, amount
    mask: Pairs | None = None
    zero: Pairs | None = None


@dataclass(frozen=True, kw_only=True)
class Prune:
    by: Literal["reap", "frequency", "mean_weight", "largest_output", "random"] = "reap"
    fraction: Share | None = None
    experts: Pairs | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if (self.fraction is None) == (self.experts is None):
            raise MoejaxError("prune needs either a fraction or a list of experts")


@dataclass(frozen=True, kw_only=True)
class Quantize:
    preset: str | None = None
    size: int | str | None = None
    types: str | None = None  # a JSON file
    calibration: str | Annotated[list[str], Field(min_length=1)] | None = None  # names in `data`
    calibration_tokens: Count = CALIBRATION_TOKENS
    tensor_types: dict[str, str] | None = None
    allow_requantize: bool = False

    def __post_init__(self) -> None:
        require_one_request(self.preset, self.size, self.types, self.calibration is not None)
        if self.size is not None:
            parse_size("size", self.size)

    @property
    def texts(self) -> list[str]:
        return [self.calibration] if isinstance(self.calibration, str) else self.calibration or []


@dataclass(frozen=True, kw_only=True)
class TrainedOn:
    data: str
    validation: str | None = None


@dataclass(frozen=True, kw_only=True)
class Finetune(TrainedOn, Training):
    data: str | Annotated[dict[str, Weight], Field(min_length=1)]  # type: ignore[assignment]  # with weights, streamed
    distil: bool = False  # from the model as it was before the first step
    allow_mismatch: bool = False  # go on even though its data has changed


@dataclass(frozen=True, kw_only=True)
class Dpo(TrainedOn, DpoTraining):
    pass


@dataclass(frozen=True, kw_only=True)
class Grpo(TrainedOn, GrpoTraining):
    reward: Function


@dataclass(frozen=True, kw_only=True)
class Python:
    call: Function
    with_: Annotated[dict[str, Any], Field(alias="with")] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Merge:
    quantize: str | None = None

    def __post_init__(self) -> None:
        if self.quantize:
            preset_named(self.quantize)


@dataclass(frozen=True, kw_only=True)
class Evaluate(OnText):
    compare: bool = False  # with the model as it was loaded
    replay: bool = False


@dataclass(frozen=True, kw_only=True)
class Generate:
    prompt: str
    raw: bool = False
    max_tokens: Count | None = None
    temperature: float | None = None
    seed: int = 0
    ignore_unsupported: bool = False
    enable_thinking: bool | None = None
    template: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class LmEval:
    tasks: Annotated[list[str], Field(min_length=1)]  # lm-eval's names, or YAML files
    limit: Count | None = None  # examples of each task
    num_fewshot: Annotated[int, Field(ge=0)] | None = None
    chat: bool = False
    enable_thinking: bool | None = None
    template: dict[str, Any] | None = None
    batch_size: Count = 16


@dataclass(frozen=True, kw_only=True)
class Save:
    format: Literal["gguf", "orbax", "safetensors", "adapter", "peft"] = "gguf"
    allow_requantize: bool = False
    speech: bool = True  # false leaves out a speech decoder, which cannot be written
    draft: bool = True  # false leaves out the draft head


@dataclass(frozen=True, kw_only=True)
class Step:
    stats: OnText | None = None
    imatrix: OnText | None = None
    route: Route | None = None
    prune: Prune | None = None
    quantize: Quantize | None = None
    finetune: Finetune | None = None
    dpo: Dpo | None = None
    grpo: Grpo | None = None
    merge: Merge | None = None
    evaluate: Evaluate | None = None
    generate: Generate | None = None
    lm_eval: LmEval | None = None
    save: Save | None = None
    python: Python | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) != 1:
            raise MoejaxError("a step names one kind, with its settings indented beneath; each step starts with a dash")

    @property
    def kind(self) -> str:
        return next(each.name for each in fields(self) if getattr(self, each.name) is not None)

    @property
    def settings(self) -> Any:
        return getattr(self, self.kind)

    @property
    def texts(self) -> list[str]:
        """The names in `data` that it reads."""
        if self.quantize:
            return self.quantize.texts
        if isinstance(settings := self.settings, TrainedOn):
            names = [settings.data] if isinstance(settings.data, str) else list(settings.data)
            return names if settings.validation is None else [*names, settings.validation]
        return [settings.data] if isinstance(settings, OnText) else []


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One point of a sweep."""

    version: Annotated[int, Field(ge=1, le=CONFIG_VERSION)] = 1
    model: Model
    mesh: dict[str, int] | Literal["auto"] | None = None
    data: dict[str, str] = field(default_factory=dict)  # by a name that steps use: a file, folder or pattern
    steps: Annotated[list[Step], Field(min_length=1, max_length=256)]

    def __post_init__(self) -> None:
        axis_sizes(self.mesh if isinstance(self.mesh, dict) else {})
        measured = False
        for index, step in enumerate(self.steps):
            for name in step.texts:
                require_known(f"in steps.{index}, the data", name, self.data)
            if step.prune and step.prune.fraction is not None and step.prune.by != "random" and not measured:
                raise MoejaxError(f"steps.{index} prunes by {step.prune.by}, and so needs a stats step before it")
            measured = bool(step.stats) or (measured and not step.prune)

    def data_of(self, step: Step) -> dict[str, str]:
        """What a step reads. The user's function is given it all."""
        return self.data if step.python else {name: self.data[name] for name in step.texts}


SCHEMA = TypeAdapter(Experiment)


def described(experiment: Experiment, defaults: bool = True) -> dict[str, Any]:
    """The experiment as JSON data."""
    return dict(SCHEMA.dump_python(experiment, mode="json", by_alias=True, exclude_defaults=not defaults))


def keys_of(kind: type) -> dict[str, Any]:
    """A dataclass's config keys and their types. A field such as `with_` loses its trailing underscore."""
    return {name.removesuffix("_"): hint for name, hint in get_type_hints(kind).items()}

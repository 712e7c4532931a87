"""What a family says of itself, so that its files can be read and written; and the families that are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from jax.typing import DTypeLike

from moejax.decoder import Decoder
from moejax.decoder.building import listed
from moejax.decoder.decoder import declared_model, declared_shapes
from moejax.errors import MoejaxError, require_kind, require_known, require_one_of
from moejax.kernels.dispatch import LAYOUTS
from moejax.kernels.memory import held_bytes
from moejax.models.files import Quirks
from moejax.nn.cache import cache_bytes, cache_dtype
from moejax.nn.config import PARTS, ModelConfig
from moejax.parallel import Splits, WeightSpec
from moejax.parallel.mesh import default_sizes
from moejax.quant import FORMATS
from moejax.roles import TABLE, Shape, WeightName

_MOST_FOR_WEIGHTS = 0.7  # of a device's memory, on a mesh that moejax chooses
_OF_SOME_FAMILIES = ("qkv_limit", *(name for name in PARTS if name != "yarn"))  # fields of a `ModelConfig`


@dataclass(frozen=True, kw_only=True)
class Family:
    """An architecture that `moejax.load` and `moejax.init` know, once it is registered.

    Args:
        name: What `ModelConfig.family` calls it.
        model: Its subclass of `Decoder`.
        model_types: Each `model_type` of a config.json that means this family, with transformers' class name for it.
        config_keys: The keys in config.json of further numeric fields of `ModelConfig`. A family has experts if it
            names `expert_width`.
        defaults: What transformers assumes for keys that config.json leaves out. A checkpoint may set
            `partial_rotary_factor` only if that has a default here.
        renames: What to replace in the names of a checkpoint's tensors, so that they become the model's paths.
        qk_norm: Whether attention norms its queries and keys.
    """

    name: str
    model: type[Decoder]
    model_types: Mapping[str, str]
    config_keys: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    qk_norm: bool = False
    _quirks: Quirks = field(default_factory=Quirks)

    @property
    def _has_experts(self) -> bool:
        return "expert_width" in self.config_keys

    @property
    def _is_built_in(self) -> bool:
        """Only built-in families can be written as GGUF or safetensors."""
        return self._quirks.gguf_keys is not None


FAMILIES: list[Family] = []


def register(family: Family) -> None:
    """Adds a family. It replaces one of yours with the same name, as when a notebook's cell is run again."""
    require_kind("the family", family, Family, "a moejax.models.Family")
    if not (isinstance(family.model, type) and issubclass(family.model, Decoder)):
        raise MoejaxError(f"a family's model must be a subclass of moejax.models.Decoder, not {family.model!r:.60}")
    for name in family.config_keys:
        require_known("the field of ModelConfig", name, [each.name for each in fields(ModelConfig)])
    others = [other for other in FAMILIES if other._is_built_in or other.name != family.name]
    for other in others:
        if other.model_types.keys() & family.model_types.keys() or (
            other.name == family.name and not family._is_built_in
        ):
            raise MoejaxError(f"the family {other.name} has that name or model_type already; `lm.swap` can change it")
    FAMILIES[:] = [*others, family]


def built_in_families() -> list[Family]:
    return [family for family in FAMILIES if family._is_built_in]


def family_of(config: ModelConfig) -> Family:
    require_one_of("family", config.family, dict.fromkeys(family.name for family in FAMILIES))
    family = next(family for family in FAMILIES if family.name == config.family)
    for name in _OF_SOME_FAMILIES if family._is_built_in else ():
        value, is_needed = getattr(config, name), name in family._quirks.needs
        if is_needed != (value is not None) and name not in family._quirks.allows:
            wanted = f"a moejax.{PARTS[name].__name__}" if is_needed else "None"
            raise MoejaxError(f"in the family {family.name}, {name} must be {wanted}, not {value!r:.60}")
    return family


def require_stock(format: str, config: ModelConfig, custom_modules: Mapping[str, str]) -> None:
    """Refuses a custom family or custom modules, for a format that can describe only built-in families."""
    if custom_modules or not family_of(config)._is_built_in:
        what = listed(custom_modules) or f"the family {config.family}"
        raise MoejaxError(f"{format} cannot hold {what}; `save` to a folder keeps any model")


def quirks_of(config: ModelConfig) -> Quirks:
    return family_of(config)._quirks


def family_for(own: Family, has_experts: bool) -> Family:
    """The family of a model that has gained or lost its experts: the first with the same class, or else `own`."""
    alike = (each for each in (own, *FAMILIES) if each.model is own.model and each._is_built_in == own._is_built_in)
    return next((family for family in alike if family._has_experts == has_experts), own)


def weight_shapes(config: ModelConfig) -> dict[WeightName, Shape]:
    """The shapes of all the weights that a checkpoint with this config must have."""
    return dict(declared_shapes(family_of(config).model, config))


@dataclass(frozen=True)
class Outline:
    """A model without its weights, which is enough to say how it is split and what memory it takes."""

    config: ModelConfig
    types: Mapping[WeightName, str]
    table_on_disk: bool = True

    @cached_property
    def specs(self) -> dict[WeightName, WeightSpec]:
        shapes = weight_shapes(self.config).items()
        return {name: WeightSpec(name[1], self.types[name], shape) for name, shape in shapes if name in self.types}

    def splits(self, backend: str, devices: int) -> Splits:
        config = self.config
        heads = config.head_count, config.key_head_count, config.delta.key_head_count if config.delta else None
        return Splits.choose(devices, *heads, self.specs.values(), LAYOUTS[backend])

    def weight_bytes(self, backend: str, splits: Splits) -> dict[WeightName, int]:
        """Each weight's size on one device."""
        sizes = {name: held_bytes(backend, spec.type_name, splits.share(spec)) for name, spec in self.specs.items()}
        return {name: 0 if name[1] == TABLE and self.table_on_disk else size for name, size in sizes.items()}

    def default_mesh(self, backend: str, devices: int, in_a_slice: int, memory: int) -> dict[str, int]:
        """Chooses the sizes of the mesh's axes for this many devices, each with `memory` bytes."""

        def fits(expert: int) -> bool:
            return sum(self.weight_bytes(backend, self.splits(backend, expert)).values()) <= _MOST_FOR_WEIGHTS * memory

        return default_sizes(devices, in_a_slice, fits, lambda expert: self.splits(backend, expert).heads)

    def cache_bytes(self, backend: str, splits: Splits, sequences: int, capacity: int, activations: DTypeLike) -> int:
        """The size of the cache on one device."""
        layers = declared_model(family_of(self.config).model, self.config).layers
        dtype = cache_dtype(backend, any(name in FORMATS for name in self.types.values()), activations)
        return cache_bytes(layers, splits, sequences, capacity, dtype)

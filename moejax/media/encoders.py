"""A model's encoders, which are read at first use, and the features that they made last."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float32

from moejax.errors import MoejaxError
from moejax.kernels.memory import require_memory
from moejax.media.config import AudioConfig, VisionConfig
from moejax.media.towers import AudioEncoder, Numerics, VisionEncoder
from moejax.nn.block import Runtime
from moejax.program_cache import keeping_programs
from moejax.text import Tokenizer
from moejax.text.markers import MARKERS

_KEPT_BYTES = 1 << 29  # of features: 16,000 tokens of the 30B's
_SENSES = {"image": "vision", "video": "vision", "audio": "audio"}
_CLASSES = {"vision": VisionEncoder, "audio": AudioEncoder}


class Piece(NamedTuple):
    """What an encoder takes at once: an image, two frames of a video, or a sound."""

    kind: str
    values: np.ndarray  # patches, or a spectrogram
    grid: tuple[int, int] | None
    digest: bytes  # of the values, their type and their shape


class Source(Protocol):
    """The encoders' files. Its methods raise if those are damaged."""

    @property
    def token_ids(self) -> Mapping[str, int]:
        """The ids that the files give for the `MARKERS`."""

    def config(self, sense: str) -> Any:
        """The config of the "vision" or "audio" encoder. It raises if there is no such encoder."""

    def floats(self, name: str) -> np.ndarray: ...


class Encoders:
    """All views of a model share these. On a mesh, each process runs them on its own first device."""

    def __init__(self, source: Source, tokenizer: Callable[[], Tokenizer] | None, runtime: Runtime) -> None:
        self.source, self._tokenizer, self._kernels = source, tokenizer, runtime.kernels
        self._device, self._dtype = runtime.partition.device, runtime.dtype
        self._modules: dict[str, Any] = {}
        self._features: dict[bytes, np.ndarray] = {}  # oldest first
        self._loading, self._encoding = threading.Lock(), threading.Lock()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Encoders":
        return self

    @property
    def vision(self) -> VisionConfig:
        return self.source.config("vision")

    @property
    def audio(self) -> AudioConfig:
        return self.source.config("audio")

    def config(self, kind: str) -> VisionConfig | AudioConfig:
        """The config of the encoder for "image", "video" or "audio". It raises if there is none."""
        return self.source.config(_SENSES[kind])

    def token_id(self, marker: str) -> int:
        if marker in self.source.token_ids:
            return self.source.token_ids[marker]
        if self._tokenizer is None or (found := self._tokenizer()._added_id(MARKERS[marker])) is None:
            raise MoejaxError(f"this checkpoint has no token {MARKERS[marker]}, and its config no {marker}_token_id")
        return found

    def _read(self, config: Any) -> dict[str, jax.Array]:
        size = sum(map(math.prod, config.shapes.values())) * np.dtype(self._dtype).itemsize
        require_memory(self._device, size, "the encoder", "try a smaller quantization of the model")

        def placed(name: str) -> jax.Array:
            values = self.source.floats(name)
            wide = values.ndim > 1 and values.itemsize > np.dtype(self._dtype).itemsize
            return jax.device_put(values.astype(self._dtype) if wide else values, self._device)

        return {name: placed(name) for name in config.shapes}

    def module(self, kind: str) -> Any:
        """The encoder for "image", "video" or "audio", which is read at first use."""
        sense = _SENSES[kind]
        with self._loading:
            if sense not in self._modules:
                config = self.source.config(sense)
                numerics = Numerics.beside(self._kernels, self._dtype, config)
                self._modules[sense] = _untraced(lambda: _CLASSES[sense](config, self._read(config), numerics))
        return self._modules[sense]

    @keeping_programs()
    def features(self, piece: Piece) -> Float32[np.ndarray, "depths tokens hidden"]:
        """Encodes a piece. Results are cached for a chat's later turns, other views and each chunk of a prefill."""
        module, operands = self.module(piece.kind), (piece.values, piece.grid) if piece.grid else (piece.values,)
        with self._encoding:
            if (features := self._features.pop(piece.digest, None)) is None:
                features = _untraced(lambda: module(*operands))
                while self._features and features.nbytes + sum(f.nbytes for f in self._features.values()) > _KEPT_BYTES:
                    del self._features[next(iter(self._features))]
            self._features[piece.digest] = features
        return features


def _untraced(function: Callable[[], Any]) -> Any:
    """Under a user's `jit` or mesh the encoders still run, on their own device, and their features are constants."""
    with jax.core.eval_context(), jax.set_mesh(None):
        return function()

"""A prompt with its images, videos and sounds: where each piece stands, and the positions that follow from that."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Float32, Float64, Int, Int32

from moejax.decoder.inputs import as_array, is_traced
from moejax.errors import MoejaxError
from moejax.kernels.shapes import require_shape
from moejax.media.config import MOST_PIXELS, VisionConfig
from moejax.media.encoders import Encoders, Piece
from moejax.nn.batch import MODALITIES, Batch

FIELDS = {  # for each kind of media, the one with its values and the one with its items' sizes
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
    "audio": ("input_features", "feature_attention_mask"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    """A prompt with its media decoded. `prepare` makes one, or you can from the arrays of transformers' processor.

    Attributes:
        input_ids: [tokens].
        pixel_values, pixel_values_videos: [patches, 1536].
        image_grid_thw, video_grid_thw: [items, 3]: pairs of frames, and rows and columns of patches.
        video_second_per_grid: [videos]. Only Qwen3-Omni needs it.
        input_features, feature_attention_mask: [sounds, 128, frames] and [sounds, frames].
    """

    input_ids: Int[np.ndarray, " tokens"]
    pixel_values: Float[np.ndarray, "patches values"] | None = None
    image_grid_thw: Int[np.ndarray, "images 3"] | None = None
    pixel_values_videos: Float[np.ndarray, "video_patches values"] | None = None
    video_grid_thw: Int[np.ndarray, "videos 3"] | None = None
    video_second_per_grid: Float[np.ndarray, " videos"] | None = None
    input_features: Float[np.ndarray, "sounds bins frames"] | None = None
    feature_attention_mask: Int[np.ndarray, "sounds frames"] | None = None

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: as_array(array, name, "numbers") for name, array in vars(self).items() if array is not None}

    def __repr__(self) -> str:
        return f"<moejax inputs: {', '.join(f'{name} {list(array.shape)}' for name, array in self._arrays.items())}>"


class MediaFeatures(NamedTuple):
    """What images, video and sound make of some rows of tokens."""

    modality: Int32[Array, "batch tokens"]  # an index into `MODALITIES`
    features: Float32[Array, "depths batch tokens hidden"]  # embeddings, and then DeepStack's; zeros for text
    position_ids: Float32[Array, "3 batch tokens"]  # RoPE's, of the text too

    def padded(self, tokens: int, depths: int = 0) -> "MediaFeatures":
        """Pads on the host with text tokens, and with zeros up to `depths` levels."""
        spare, deeper = (0, tokens - self.modality.shape[1]), (0, max(0, depths - len(self.features)))
        gaps = [(0, 0), spare], [deeper, (0, 0), spare, (0, 0)], [(0, 0), (0, 0), spare]
        return MediaFeatures._make(map(np.pad, self, gaps))

    def added_to(self, batch: Batch) -> Batch:
        return batch._replace(
            modalities=self.modality,
            embeddings=self.features[0],
            deepstack=self.features[1:],
            position_ids=self.position_ids,
        )


class _Run(NamedTuple):
    """Pieces whose tokens follow each other, and whose positions count from the same one."""

    pieces: list[Piece]
    offsets: Float64[np.ndarray, "3 tokens"]  # in time, height and width


class Span(NamedTuple):
    start: int
    stop: int
    piece: Piece


def _piece(kind: str, values: np.ndarray, grid: tuple[int, int] | None) -> Piece:
    values = np.ascontiguousarray(values, np.uint8 if grid and values.dtype == np.uint8 else np.float32)
    if not np.isfinite(values).all():
        raise MoejaxError(f"{FIELDS[kind][0]} has values that are NaN or infinite")
    digest = hashlib.sha256(repr((values.dtype.name, values.shape, grid)).encode())
    digest.update(values.data)
    return Piece(kind, values, grid, digest.digest())


def _seconds_per_pair(arrays: dict[str, np.ndarray], videos: int) -> np.ndarray:
    seconds = arrays.get("video_second_per_grid", np.zeros(0))
    if seconds.shape != (videos,) or seconds.dtype.kind not in "iuf" or not ((seconds > 0) & (seconds < 1e5)).all():
        raise MoejaxError(f"this model needs video_second_per_grid: a positive number for each of {videos} videos")
    return seconds


def _pictures(encoders: Encoders, kind: str, arrays: dict[str, np.ndarray]) -> Iterator[_Run]:
    values_name, sizes_name = FIELDS[kind]
    config, patches, grids = encoders.vision, arrays[values_name], arrays[sizes_name]
    merge, timed = config.merge_size, kind == "video" and not config.writes_times
    require_shape(sizes_name, grids, (max(1, grids.size // 3), 3))
    if grids.dtype.kind not in "iu" or ((grids < 1) | (grids >= 1 << 20)).any() or (grids[:, 1:] % merge).any():
        raise MoejaxError(f"{sizes_name} must hold positive whole numbers, with rows and columns divisible by {merge}")
    require_shape(values_name, patches, (sum(t * h * w for t, h, w in grids.tolist()), config.patch_values))
    steps = _seconds_per_pair(arrays, len(grids)) * config.positions_per_second if timed else np.zeros(len(grids))
    for (pairs, rows, columns), step in zip(grids.tolist(), steps, strict=True):
        if rows * columns * config.patch_size**2 > 2 * MOST_PIXELS or (kind == "image" and pairs > 1):
            raise MoejaxError(f"{sizes_name} has {[pairs, rows, columns]}, which is more than one {kind} can be")
        own, patches = np.split(patches, [pairs * rows * columns])
        pieces = [_piece(kind, each, (rows, columns)) for each in np.split(own, pairs)]
        for run in [pieces] if timed else [[piece] for piece in pieces]:
            places = np.indices((len(run), rows // merge, columns // merge)).reshape(3, -1)
            yield _Run(run, places * np.array([[step], [1], [1]]))


def _sounds(encoders: Encoders, kind: str, arrays: dict[str, np.ndarray]) -> Iterator[_Run]:
    values_name, sizes_name = FIELDS[kind]
    config, features, masks = encoders.audio, arrays[values_name], arrays[sizes_name]
    count, frames = (1, 1, *masks.shape)[-2:]
    require_shape(sizes_name, masks, (max(1, count), frames))
    require_shape(values_name, features, (count, config.mel_bins, frames))
    for spectrogram, mask in zip(features, masks != 0, strict=True):
        if not mask.any():
            raise MoejaxError(f"{sizes_name} leaves a sound no frames")
        offsets = np.tile(np.arange(config.tokens_for(int(mask.sum())), dtype=float), (3, 1))
        yield _Run([_piece(kind, spectrogram[:, mask], None)], offsets)


def _placed(encoders: Encoders, kind: str, arrays: dict[str, np.ndarray], ids: np.ndarray) -> list[tuple[int, _Run]]:
    """Each run of this kind, with its first token."""
    if not (given := [name for name in FIELDS[kind] if name in arrays]):
        return []
    if len(given) < 2 or any(arrays[name].dtype.kind not in "biuf" for name in given):
        raise MoejaxError(f"inputs need both {' and '.join(FIELDS[kind])}, as arrays of numbers")
    runs = list((_sounds if kind == "audio" else _pictures)(encoders, kind, arrays))
    sizes, places = [run.offsets.shape[1] for run in runs], np.flatnonzero(ids == encoders.token_id(kind))
    if len(places) != sum(sizes):
        raise MoejaxError(f"input_ids has {len(places):,} {kind} tokens, and {given[1]} makes {sum(sizes):,}")
    groups = np.split(places, np.cumsum(sizes)[:-1])
    if any(group[-1] - group[0] >= len(group) for group in groups):
        raise MoejaxError(f"in input_ids, other tokens interrupt an item's {kind} tokens; a sound track is unsupported")
    return [(int(group[0]), run) for group, run in zip(groups, runs, strict=True)]


@dataclass(frozen=True, eq=False, repr=False)
class Media:
    """The media of one prompt. Nothing is encoded until its features are asked for."""

    encoders: Encoders
    inputs: Inputs
    spans: list[Span]  # in order
    modality: Int32[np.ndarray, " tokens"]
    position_ids: Float64[np.ndarray, "3 tokens"]  # RoPE's
    shifts: Float64[np.ndarray, " tokens"]  # how far the positions of text from here on are from its indices

    @property
    def size(self) -> int:
        """The size of the pieces' values, in bytes."""
        return sum(span.piece.values.nbytes for span in self.spans)

    def shift_at(self, index: int) -> float:
        """How far the position of text at this index is from the index, which may lie past the prompt."""
        return float(self.shifts[min(index, len(self.shifts) - 1)])

    def modality_of(self, start: int, stop: int) -> Int32[np.ndarray, " tokens"]:
        own = self.modality[start:stop]
        return np.pad(own, (0, stop - start - len(own)))

    def features(self, start: int, stop: int) -> MediaFeatures | None:
        """The features of these tokens of the prompt, as a batch of one, or None if they are all text."""
        first, last = (bisect_right(self.spans, at, key=lambda span: span.start) for at in (start, stop - 1))
        if not (spans := [span for span in self.spans[max(0, first - 1) : last] if span.stop > start]):
            return None
        found = [(span, self.encoders.features(span.piece)) for span in spans]
        depths, _, hidden = max(own.shape for _, own in found)
        features: Float32[np.ndarray, "depths 1 tokens hidden"] = np.zeros(
            (depths, 1, stop - start, hidden), np.float32
        )
        for span, own in found:
            low, high = max(span.start, start), min(span.stop, stop)
            features[: len(own), 0, low - start : high - start] = own[:, low - span.start : high - span.start]
        arrays: Any = self.modality[None, start:stop], features, np.float32(self.position_ids[:, None, start:stop])
        return MediaFeatures(*arrays)

    @property
    def gallery(self) -> "Gallery | None":
        spans = [span for span in self.spans if span.piece.grid]
        places = tuple((span.start, span.piece.digest) for span in spans)
        return Gallery(self.encoders.vision, places, spans) if spans else None

    def _identities(self) -> Iterator[tuple[Any, ...]]:
        return ((start, piece.kind, piece.digest, self.position_ids[0, start]) for start, _, piece in self.spans)


@dataclass(frozen=True, repr=False)
class Gallery:
    """A prompt's pictures, without the model. Equal for equal pictures."""

    config: VisionConfig
    places: tuple[tuple[int, bytes], ...]
    spans: list[Span] = field(compare=False)


def first_difference(*both: Media | None) -> float:
    """The first token at which two prompts' media differ, or infinity."""
    pairs = zip_longest(*(media._identities() if media else () for media in both), fillvalue=(np.inf,))
    return next((min(one[0], other[0]) for one, other in pairs if one != other), np.inf)


def lay_out(encoders: Encoders, inputs: Inputs, ids: Int[np.ndarray, " tokens"], hidden_size: int) -> Media | None:
    """`ids` are the inputs' own, checked. None if there are no media."""
    arrays, spans, shift = inputs._arrays, [], 0.0
    if is_traced(arrays):
        raise MoejaxError("the encoders take no traced arrays; close over the inputs")
    runs = sorted((run for kind in FIELDS for run in _placed(encoders, kind, arrays, ids)), key=lambda run: run[0])
    modality, changes = np.zeros(len(ids), np.int32), np.zeros(len(ids))
    position_ids = np.full((3, len(ids)), np.nan)
    for start, (pieces, offsets) in runs:
        stop, size, kind = start + offsets.shape[1], offsets.shape[1] // len(pieces), pieces[0].kind
        spans += [Span(start + size * index, start + size * (index + 1), piece) for index, piece in enumerate(pieces)]
        modality[start:stop], position_ids[:, start:stop] = MODALITIES.index(kind), start + shift + offsets
        changes[stop - 1] = offsets.max() + 1 - (stop - start)
        shift += changes[stop - 1]
    for kind in {span.piece.kind for span in spans}:
        if (made := encoders.config(kind).output_size) != hidden_size:
            raise MoejaxError(f"the {kind} encoder makes rows of {made:,}, and this model takes {hidden_size:,}")
        encoders.module(kind)  # so that a failure is this prompt's alone, and not a whole batch's
    shifts = changes.cumsum()
    position_ids = np.where(modality > 0, position_ids, np.arange(len(ids)) + shifts)
    return Media(encoders, inputs, spans, modality, position_ids, shifts) if spans else None

"""The settings of the encoders and of what comes before them, and the weights that they imply."""

from dataclasses import dataclass
from typing import Any

from moejax.errors import MoejaxError, require_integer, require_number

FRAMES_PER_PATCH = 2
MOST_PIXELS = 1 << 24  # that an encoder is given in one picture, which is also the most that Qwen's settings allow
MOST_VIDEO_PIXELS = 1 << 29  # in all the frames that are taken from one video
MOST_FRAMES = 2048  # that are taken from one video
CONVOLUTIONS = (1, 2, 3)  # of the audio encoder. Each halves time and frequency
AS_OMNI: dict[str, Any] = {"image_pixels": (3136, 12_845_056), "positions_per_second": 13.0}  # where it differs

Shapes = dict[str, tuple[int, ...]]  # by the names in llama.cpp's mmproj files


def _layer(name: str, *shape: int) -> Shapes:
    """A norm, a matrix or a convolution, with its bias."""
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def halved(size: int) -> int:
    """An axis's size after all the convolutions, each of which halves it and rounds up."""
    return -(-size // 2 ** len(CONVOLUTIONS))


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    layer_count: int
    width: int
    head_count: int
    mlp_width: int
    output_size: int
    norm_epsilon: float

    def __post_init__(self) -> None:
        for name, most in {"layer_count": 256, "width": 1 << 14, "mlp_width": 1 << 16, "output_size": 1 << 17}.items():
            require_integer(f"an encoder's {name}", getattr(self, name), 1, most)
        require_integer("an encoder's head_count", self.head_count, 1, self.width)
        require_number("an encoder's norm_epsilon", self.norm_epsilon, 1e-30, 1)
        if self.width % self.head_count:
            raise MoejaxError(f"an encoder's width of {self.width} does not part into {self.head_count} heads")

    def _blocks(self, prefix: str, *projections: str) -> Shapes:
        width, inner, shapes = self.width, self.mlp_width, Shapes()
        parts = dict.fromkeys(projections, (3 * width // len(projections), width))
        parts |= {"attn_out": (width, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
        for layer in range(self.layer_count):
            for part, shape in {"ln1": (width,), "ln2": (width,), **parts}.items():
                shapes |= _layer(f"{prefix}.blk.{layer}.{part}", *shape)
        return shapes


@dataclass(frozen=True, kw_only=True)
class VisionConfig(EncoderConfig):
    """The defaults are those of the published Qwen3-VL and Qwen3.5. A pair is the least and the most."""

    patch_size: int = 16
    merge_size: int = 2  # a token is a square of patches with this side
    table_side: int = 48  # of the learned positions
    deepstack: tuple[int, ...] = ()  # the blocks whose outputs are added to the decoder's first layers
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_pixels: tuple[int, ...] = (1 << 16, MOST_PIXELS)
    video_pixels: tuple[int, ...] = (4096, 25_165_824)  # in all frames together
    video_frames: tuple[int, ...] = (4, 768)
    fps: float = 2.0
    positions_per_second: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in {"patch_size": 64, "merge_size": 8, "table_side": 1024}.items():
            require_integer(f"the vision encoder's {name}", getattr(self, name), 1, most)
        if self.width // self.head_count % 4:
            raise MoejaxError(f"the vision encoder's heads of {self.width // self.head_count} are no multiple of 4")
        for block in self.deepstack:
            require_integer("each of DeepStack's blocks", block, 0, self.layer_count - 1)
        for name, least in {"mean": -1e3, "deviation": 1e-6}.items():
            if len(values := getattr(self, name)) != 3:
                raise MoejaxError(f"the pixels' {name} needs three numbers, not {values!r:.60}")
            for value in values:
                require_number(f"the pixels' {name}", value, least, 1e3)
        ranges = {"image_pixels": MOST_PIXELS, "video_pixels": MOST_VIDEO_PIXELS, "video_frames": MOST_FRAMES}
        for name, most in ranges.items():
            low, high = getattr(self, name)
            require_integer(f"the least of {name}", low, 1, most)
            require_integer(f"the most of {name}", high, 1, 1 << 62)
        require_number("a video's fps", self.fps, 1e-3, 1e3)
        require_number("a video's positions per second", self.positions_per_second, 0, 1e3)

    @property
    def writes_times(self) -> bool:
        """Whether a video's timestamps are written into the prompt. Omni encodes them in the positions instead."""
        return not self.positions_per_second

    @property
    def token_side(self) -> int:
        """The side of a token's square, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def patch_values(self) -> int:
        return 3 * FRAMES_PER_PATCH * self.patch_size**2

    @property
    def shapes(self) -> Shapes:
        joined, kernel = self.width * self.merge_size**2, (self.width, 3, self.patch_size, self.patch_size)
        shapes = _layer("v.patch_embd", *kernel) | {"v.patch_embd.weight.1": kernel}
        shapes |= {"v.position_embd.weight": (self.table_side**2, self.width)} | self._blocks("v", "attn_qkv")
        for norm, inward, outward in self.mergers:
            shapes |= _layer(norm, self.width if norm == "v.post_ln" else joined)
            shapes |= _layer(inward, joined, joined) | _layer(outward, self.output_size, joined)
        return shapes

    @property
    def mergers(self) -> list[tuple[str, ...]]:
        """The names of each one's norm and two matrices: the last block's, and then DeepStack's."""
        deep = [tuple(f"v.deepstack.{block}.{part}" for part in ("norm", "fc1", "fc2")) for block in self.deepstack]
        return [("v.post_ln", "mm.0", "mm.2"), *deep]


@dataclass(frozen=True, kw_only=True)
class AudioConfig(EncoderConfig):
    """The defaults are those of the published Qwen3-Omni. A frame of the spectrogram is 10 ms."""

    mel_bins: int = 128
    channels: int = 480  # of the convolutions
    chunk_frames: int = 100  # that are convolved together
    window_chunks: int = 8  # that attend to each other

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in {"mel_bins": 512, "channels": 4096, "chunk_frames": 1000, "window_chunks": 64}.items():
            require_integer(f"the audio encoder's {name}", getattr(self, name), 1, most)
        if self.width % 2 or self.width < 4:
            raise MoejaxError(f"the audio encoder's width must be even and at least 4, not {self.width}")

    def tokens_for(self, frames: int) -> int:
        chunks, rest = divmod(frames, self.chunk_frames)
        return chunks * halved(self.chunk_frames) + halved(rest)

    @property
    def shapes(self) -> Shapes:
        shapes = Shapes()
        for number in CONVOLUTIONS:
            shapes |= _layer(f"a.conv2d.{number}", self.channels, self.channels if number > 1 else 1, 3, 3)
        shapes["a.conv_out.weight"] = self.width, self.channels * halved(self.mel_bins)
        shapes |= self._blocks("a", "attn_q", "attn_k", "attn_v") | _layer("a.post_ln", self.width)
        return (
            shapes | _layer("mm.a.mlp.1", self.width, self.width) | _layer("mm.a.mlp.2", self.output_size, self.width)
        )

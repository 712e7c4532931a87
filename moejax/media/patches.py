"""How large a picture is made, which of a video's frames are taken, and how they are cut into patches."""

import math

import numpy as np
from jaxtyping import Float32, Int, Int32, Shaped, UInt8

from moejax.errors import MoejaxError
from moejax.media.config import FRAMES_PER_PATCH, MOST_FRAMES, MOST_PIXELS, MOST_VIDEO_PIXELS, VisionConfig

IMAGE_TOKENS, FRAME_TOKENS = 2048, 768  # the most, unless `max_pixels` is given. A 1080p image keeps its size
_FEWEST_IN_OMNIS_FRAME = 128  # tokens
_MOST_OBLONG = 200
# From [pairs, frame, token row, patch row, y, token column, patch column, x, channel].
_PATCH_ORDER = 0, 2, 5, 3, 6, 8, 1, 4, 7

Size = tuple[int, int]  # height and width


def _fitted(size: Size, side: int, least: float, most: float) -> Size:
    """Resizes to whole tokens, with about the same aspect ratio and an area within the bounds. `most` comes first."""
    if max(size) > _MOST_OBLONG * min(size):
        raise MoejaxError(
            f"it is {size[1]} by {size[0]} pixels, and no side may be over {_MOST_OBLONG} times the other"
        )
    area, tokens = math.prod(size), [round(length / side) for length in size]
    if math.prod(tokens) * side**2 < least:
        tokens = [math.ceil(length * math.sqrt(least / area) / side) for length in size]
    if math.prod(tokens) * side**2 > most:
        tokens = [max(1, math.floor(length / math.sqrt(area / most) / side)) for length in size]
    return tokens[0] * side, tokens[1] * side


def image_size(config: VisionConfig, size: Size, max_pixels: int | None) -> Size:
    least, most = config.image_pixels
    usual = min(most, MOST_PIXELS, IMAGE_TOKENS * config.token_side**2)
    return _fitted(size, config.token_side, least, max_pixels or usual)


def frame_size(config: VisionConfig, size: Size, frames: int, max_pixels: int | None) -> Size:
    side = config.token_side
    least, most = (min(total, MOST_VIDEO_PIXELS) / frames for total in config.video_pixels)
    if not config.writes_times:
        least = _FEWEST_IN_OMNIS_FRAME * side**2
    elif min(size) < side:
        size = int(size[0] * (side / min(size))), int(size[1] * (side / min(size)))
    return _fitted(size, side, least, min(most, max_pixels or FRAME_TOKENS * side**2))


def sampled_frames(config: VisionConfig, count: int, rate: float, fps: float) -> Int[np.ndarray, " frames"]:
    least, most = config.video_frames
    taken = min(max(int(count / rate * fps), least), most, MOST_FRAMES, count)
    return np.linspace(0, count - 1, taken).round().astype(int)


def in_pairs(frames: Int[np.ndarray, " frames"]) -> Int[np.ndarray, "pairs 2"]:
    return np.pad(frames, (0, -len(frames) % FRAMES_PER_PATCH), mode="edge").reshape(-1, FRAMES_PER_PATCH)


def as_patches(config: VisionConfig, frames: UInt8[np.ndarray, "frames height width 3"]) -> UInt8[np.ndarray, "_ _"]:
    """A token's patches follow each other, and each runs by channel, frame, y and x."""
    token, (rows, columns) = (config.merge_size, config.patch_size), np.array(frames.shape[1:3]) // config.token_side
    cut = frames.reshape(-1, FRAMES_PER_PATCH, rows, *token, columns, *token, 3)
    return cut.transpose(_PATCH_ORDER).reshape(-1, config.patch_values)


def first_frame(
    config: VisionConfig, patches: Shaped[np.ndarray, "patches values"], grid: Size
) -> Float32[np.ndarray, "height width 3"]:
    """Undoes `as_patches` and `normalised`, to colours from 0 to 1."""
    merge, patch = config.merge_size, config.patch_size
    cut = normalised(config, patches).reshape(1, grid[0] // merge, -1, merge, merge, 3, FRAMES_PER_PATCH, patch, patch)
    frame = cut.transpose(np.argsort(_PATCH_ORDER).tolist())[0, 0].reshape(grid[0] * patch, -1, 3)
    return np.clip(frame * np.float32(config.deviation) + np.float32(config.mean), 0, 1)


def normalised(config: VisionConfig, patches: Shaped[np.ndarray, "patches values"]) -> Float32[np.ndarray, "_ _"]:
    """Converts uint8 patches, which take a quarter of the memory, to normalised floats. Floats are left alone."""
    if patches.dtype != np.uint8:
        return patches
    mean, deviation = (np.repeat(np.float32(each), patches.shape[1] // 3) for each in (config.mean, config.deviation))
    return (patches / np.float32(255) - mean) / deviation


def patch_places(config: VisionConfig, grid: Size) -> Int32[np.ndarray, "patches 2"]:
    """The row and column of each patch."""
    merge = config.merge_size
    places = np.indices(grid, np.int32).reshape(2, grid[0] // merge, merge, -1, merge)
    return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

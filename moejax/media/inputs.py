"""A prompt with its images, videos and sounds, ready for the encoders."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from moejax.decoder.inputs import as_array

FIELDS = {  # for each kind of media, the one with its values and the one with its items' sizes
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
    "audio": ("input_features", "feature_attention_mask"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    """Made by `LanguageModel.prepare`, or from the arrays that transformers' processor gives under the same names.

    A grid counts an item's pairs of frames, and its rows and columns of patches.
    """

    input_ids: Int[np.ndarray, " tokens"]
    pixel_values: Float[np.ndarray, "patches values"] | None = None
    image_grid_thw: Int[np.ndarray, "images 3"] | None = None
    pixel_values_videos: Float[np.ndarray, "video_patches values"] | None = None
    video_grid_thw: Int[np.ndarray, "videos 3"] | None = None
    video_second_per_grid: Float[np.ndarray, " videos"] | None = None  # only Omni needs it
    input_features: Float[np.ndarray, "sounds bins frames"] | None = None
    feature_attention_mask: Int[np.ndarray, "sounds frames"] | None = None

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: as_array(array, name, "numbers") for name, array in vars(self).items() if array is not None}

    def __repr__(self) -> str:
        return f"<moejax inputs: {', '.join(f'{name} {list(array.shape)}' for name, array in self._arrays.items())}>"

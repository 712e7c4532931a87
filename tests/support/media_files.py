"""Made-up images, videos and sounds, as arrays, as files and as the parts of a message."""

from io import BytesIO

import av
import numpy as np
from PIL import Image


def picture(height, width, seed=0):
    """Smooth enough for JPEG, and unlike itself when it is turned."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def film(frames, height=64, width=96):
    return np.stack([picture(height, width, seed) for seed in range(frames)])


def sound(seconds, rate=16_000):
    """A sweep that repeats every 1.3 seconds, over a quiet chord."""
    time = np.arange(round(seconds * rate)) / rate
    chord = sum(0.02 * np.sin(2 * np.pi * hertz * time) for hertz in range(110, 7000, 230))
    return np.float32(0.3 * np.sin(2 * np.pi * 2000 * (time % 1.3) ** 2) * np.sin(np.pi * time / 1.3) ** 2 + chord / 2)


def image_file(image, format="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := BytesIO(), format, **options)
    return file.getvalue()


def sound_file(channels, rate=16_000, format="wav", codec="pcm_s16le"):
    channels = np.atleast_2d(channels)
    with av.open(file := BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate, layout=(layout := "stereo" if len(channels) == 2 else "mono"))
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels, np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def video_file(
    frames, rate=10, format="mp4", codec="libx264", pixels="yuv444p", rotation=0, mirrored=False, ticks=None
):
    """`ticks` are the frames' times, in steps of the rate."""
    with av.open(file := BytesIO(), "w", format) as container:
        stream = container.add_stream(
            codec, rate, options={"crf": "4", "g": "10", "sc_threshold": "0"} if codec.startswith("lib") else {}
        )
        coder = stream.codec_context
        coder.height, coder.width, coder.pix_fmt = *frames.shape[1:3], pixels
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for values, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(values), ("rgb24", "rgba")[values.shape[-1] - 3])
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def image(given):
    return {"type": "image", "image": given}


def video(given, fps=10):
    return {"type": "video", "video": given} | ({"fps": fps} if isinstance(given, np.ndarray) else {})


def audio(given, rate=16_000):
    return {"type": "audio", "audio": given} | ({"sampling_rate": rate} if isinstance(given, np.ndarray) else {})


def chat(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]

"""Files as people have them, beside clean ones; and those that must be refused."""

import struct
import subprocess
import sys
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from moejax import MoejaxError
from moejax.media import decoding
from tests.support.media_files import (
    audio,
    chat,
    film,
    image,
    image_file,
    picture,
    sound,
    sound_file,
    video,
    video_file,
)
from tests.support.weights import nmse

CLEAN = picture(96, 160)
GREY = CLEAN[..., 0]
FRAMES = film(25)


def _turned(orientation, stored, format):
    (exif := Image.Exif())[0x0112] = orientation
    return image_file(np.ascontiguousarray(stored), format, exif=exif, quality=98, subsampling=0)


def _half_hidden(channels):
    """And what it looks like on white."""
    hidden = np.indices(GREY.shape)[1] < 50
    stored = np.dstack([np.where(hidden[..., None], 0, CLEAN[..., :channels]), np.where(hidden, 0, 255)])
    return image_file(np.uint8(stored)), np.uint8(np.where(hidden[..., None], 255, CLEAN[..., :channels] * np.ones(3)))


# Turned, and with text for a resolution.
ODD_EXIF = b"Exif\0\0II*\0" + struct.pack("<IH" + "HHII" * 2 + "I", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 3, 0x3237, 0)
PALETTE = Image.fromarray(CLEAN).quantize(16)
IMAGES = {
    "PNG": (image_file(CLEAN), CLEAN, 0),
    "Pillow's own": (Image.fromarray(CLEAN), CLEAN, 0),
    "WebP": (image_file(CLEAN, "WEBP", lossless=True), CLEAN, 0),
    "turned JPEG": (_turned(6, np.rot90(CLEAN), "JPEG"), CLEAN, 1e-3),
    "mirrored PNG": (_turned(2, CLEAN[:, ::-1], "PNG"), CLEAN, 0),
    "turned TIFF": (image_file(np.ascontiguousarray(np.rot90(CLEAN, -1)), "TIFF", tiffinfo={0x0112: 8}), CLEAN, 0),
    "odd EXIF": (image_file(np.ascontiguousarray(np.rot90(CLEAN)), exif=ODD_EXIF), CLEAN, 0),
    "junk for EXIF": (image_file(CLEAN, exif=b"Exif\0\0no such thing"), CLEAN, 0),
    "alpha": (*_half_hidden(3), 0),
    "grey with alpha": (*_half_hidden(1), 0),
    "transparent GIF": (
        image_file(PALETTE, "GIF", transparency=3),
        np.uint8(np.where(np.asarray(PALETTE)[..., None] == 3, 255, PALETTE.convert("RGB"))),
        0,
    ),
    "grey": (image_file(GREY), np.dstack([GREY] * 3), 0),
    "16 bits": (image_file(np.uint16(GREY) * 257), np.dstack([GREY] * 3), 0),
    "16-bit TIFF": (image_file((np.uint16(GREY) * 257).astype(">u2"), "TIFF"), np.dstack([GREY] * 3), 0),
    "CMYK": (image_file(Image.fromarray(CLEAN).convert("CMYK"), "JPEG", quality=98), CLEAN, 1e-3),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(vl, name):
    given, clean, loss = IMAGES[name]
    got, want = (vl.prepare(chat(image(each))) for each in (given, clean))
    assert got.image_grid_thw.tolist() == [[1, 6, 10]]
    assert nmse(got.pixel_values, want.pixel_values) <= loss


@pytest.mark.parametrize(
    "file",
    [
        lambda: video_file(FRAMES),
        lambda: video_file(FRAMES, format="webm", codec="libvpx-vp9"),
        lambda: video_file(FRAMES, format="matroska", codec="ffv1", pixels="bgr0"),
        lambda: video_file(FRAMES, format="mpegts"),
        lambda: video_file(FRAMES, format="matroska", ticks=range(40_000, 40_025)),
        lambda: video_file(FRAMES[:, :, ::-1], mirrored=True),
        *(
            lambda turns=turns: video_file(np.rot90(FRAMES, -turns, (1, 2)), rotation=90 * turns)
            for turns in (1, 2, -1)
        ),
    ],
)
def test_videos(vl, file):
    got, want = (vl.prepare(chat(video(each))) for each in (file(), FRAMES))
    assert got.input_ids.tolist() == want.input_ids.tolist()
    assert nmse(got.pixel_values_videos, want.pixel_values_videos) < 2e-3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_pillows(vl, orientation):
    data = _turned(orientation, CLEAN, "PNG")
    want = np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(data))))
    assert nmse(*(vl.prepare(chat(image(each))).pixel_values for each in (data, want))) == 0


def test_a_recording_whose_rate_varies_is_sampled_by_time(vl):
    ticks = [*range(20), *range(30, 151, 30)]
    steady = FRAMES[np.searchsorted(ticks, range(151), "right") - 1]
    got, want = (vl.prepare(chat(part)) for part in (video(video_file(FRAMES, 30, ticks=ticks)), video(steady, 30)))
    assert got.input_ids.tolist() == want.input_ids.tolist()
    assert nmse(got.pixel_values_videos, want.pixel_values_videos) < 2e-3


def test_a_capture_begins_at_its_first_keyframe_and_alpha_is_white(vl):
    capture, hidden = video_file(FRAMES, format="mpegts"), np.pad(FRAMES, [(0, 0)] * 3 + [(0, 1)])
    for data, clean in [
        (capture[len(capture) // 188 // 5 * 188 :], FRAMES[10:]),
        (video_file(hidden, format="mov", codec="qtrle", pixels="argb"), FRAMES | 255),
    ]:
        assert nmse(*(vl.prepare(chat(video(each))).pixel_values_videos for each in (data, clean))) < 2e-3


def _stereo(rate):
    difference = 0.2 * np.sin(np.arange(3 * rate) * 2 * np.pi * 500 / rate)
    return np.stack([sound(3, rate) + difference, sound(3, rate) - difference])


def _with_latin_1_title(wav):
    tags = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + b"caf\xe9s\0"
    return b"RIFF" + struct.pack("<I", len(wav) + len(tags) - 8) + wav[8:] + tags


SOUNDS = {
    "WAV": (lambda: audio(sound_file(sound(3))), 1e-5),
    "old tags": (lambda: audio(_with_latin_1_title(sound_file(sound(3)))), 1e-5),
    "from a pipe": (lambda: audio(b"RIFF\xff\xff\xff\xff" + sound_file(sound(3))[8:]), 1e-5),
    "miscounted": (lambda: audio(b"RIFF" + struct.pack("<I", 96_200) + sound_file(sound(3))[8:]), 1e-5),
    "stereo": (lambda: audio(sound_file(_stereo(16_000))), 1e-5),
    "44.1 kHz": (lambda: audio(sound_file(_stereo(44_100), 44_100, codec="pcm_s24le")), 1e-3),
    "an array at 48 kHz": (lambda: audio(sound(3, 48_000), 48_000), 1e-3),
    "FLAC": (lambda: audio(sound_file(_stereo(44_100), 44_100, "flac", "flac")), 1e-3),
    "MP3": (lambda: audio(sound_file(sound(3, 44_100), 44_100, "mp3", "libmp3lame")), 2e-2),
    "Opus": (lambda: audio(sound_file(sound(3, 48_000), 48_000, "ogg", "libopus")), 5e-2),
    "M4A": (lambda: audio(sound_file(sound(3, 48_000), 48_000, "ipod", "aac")), 0.1),
}


@pytest.mark.parametrize("name", SOUNDS)
def test_sounds(omni, name):
    part, loss = SOUNDS[name]
    got, want = (omni.prepare(chat(each)).input_features for each in (part(), audio(sound(3))))
    assert got.shape[-1] - want.shape[-1] in range(3 if name == "M4A" else 1)
    assert nmse(got[..., :300], want) < loss


def _claiming(width, height):
    data = bytearray(image_file(CLEAN))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def _half(data):
    return data[: len(data) // 2]


REFUSED = [
    (lambda: image(b""), "image 1: it does not decode as any of JPEG"),
    (lambda: image(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"), "does not decode as any"),
    (lambda: image(_half(image_file(CLEAN, "JPEG"))), "does not decode: .*truncated"),
    (lambda: image(_claiming(12_000, 12_000)), "12,000 by 12,000, over the limit of 134,217,728 pixels"),
    (lambda: image(_claiming(10**5, 10**5)), "over the limit of 134,217,728 pixels"),
    (lambda: image(image_file(np.float32(GREY), "TIFF")), "floats"),
    (lambda: image(np.zeros((2, 500, 3), np.uint8)), "no side may be over 200 times"),
    (lambda: image(CLEAN / 255), r"uint8 \[height, width, 3\]; not float64"),
    (lambda: image("nothing.png"), r"image 1 \('nothing.png'\): No such file"),
    (lambda: image("."), "Is a directory"),
    (lambda: image("https://example.invalid/a.png"), "no URL is fetched"),
    (lambda: {"type": "image"}, "a path, a file's bytes or an array"),
    (lambda: image(CLEAN) | {"max_pixels": 9}, "no use for 'max_pixels'"),
    (lambda: {"type": "image_url", "image_url": {"url": "a.png"}}, "parts of type image, video, audio or text"),
    (lambda: video(b"not a video" * 99), "video 1: it does not decode"),
    (lambda: video(b""), "does not decode"),
    (lambda: video(_half(video_file(FRAMES))), "does not decode"),
    (lambda: video(_half(video_file(FRAMES, format="matroska"))), "cut short"),
    (lambda: video(sound_file(sound(1))), "no video stream"),
    (lambda: {"type": "video", "video": FRAMES}, '"fps" must be a number'),
    (lambda: video(FRAMES[:0]), "not uint8 of shape"),
    (lambda: audio(image_file(CLEAN)), "audio 1: it does not decode"),
    (lambda: audio(video_file(FRAMES)), "no audio stream"),
    (lambda: audio(_half(sound_file(sound(3)))), "cut short"),
    (lambda: audio(_half(sound_file(sound(3), 16_000, "flac", "flac"))), "cut short|does not decode"),
    (lambda: audio(sound(0.01)), "more than 12.5 ms"),
    (lambda: audio(sound(1) * np.nan), "reach nan"),
    (lambda: audio(sound(1) * 32768), "between -1 and 1"),
    (lambda: audio(sound_file(np.zeros(999), 10**8)), "its sampling rate must be"),
    (lambda: image("~no one.png"), "No such file"),
    (lambda: image("a\0"), "no NUL"),
    (lambda: audio(np.int16(sound(1) * 30_000)), "float .samples."),
    (lambda: {"type": "audio", "audio": sound(1)}, '"sampling_rate" must be a whole number'),
    (lambda: audio(np.zeros(3_601_000), 1000), "limit of 3,600 seconds"),
    (lambda: audio(sound_file(np.zeros(3_601_000), 1000, "flac", "flac")), "limit of 3,600 seconds"),
]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(("part", "complaint"), REFUSED)
def test_refusals(omni, part, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        omni.prepare(chat(part()))


def test_half_an_mp3_that_states_its_length_is_refused(omni):
    with pytest.raises(MoejaxError, match="cut short"):
        omni.prepare(chat(audio(_half(sound_file(sound(3), 16_000, "mp3", "libmp3lame")))))


def test_sounds_that_were_joined_as_bytes(omni):
    mono, stereo = (sound_file(each, 16_000, "mp3", "libmp3lame") for each in (sound(3), _stereo(16_000)))
    with pytest.warns(UserWarning, match="do not decode, and are left out"):
        frames = omni.prepare(chat(audio(mono + stereo + bytes(2000)))).feature_attention_mask.sum()
    assert abs(frames - 600) < 25


def test_limits_hold_where_a_header_gives_no_length(omni, monkeypatch):
    moving, heard = video_file(FRAMES, format="matroska"), sound_file(sound(3), 16_000, "matroska", "flac")
    monkeypatch.setattr(decoding, "MOST_DECODED_PIXELS", FRAMES[..., 0].size - 1)
    with pytest.raises(MoejaxError, match="frames together"):
        omni.prepare(chat(video(moving)))
    monkeypatch.setattr(decoding, "MOST_SECONDS", 2)
    monkeypatch.setattr("moejax.media.decoding._stated_seconds", lambda _: 0)
    for part in (video(moving), audio(heard)):
        with pytest.raises(MoejaxError, match="limit of 2 seconds"):
            omni.prepare(chat(part))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile own.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2.5,\nown.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(vl, tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mp4").write_bytes(video_file(FRAMES))
    (tmp_path / "list.m3u8").write_text(playlist)
    assert vl.prepare(chat(video("own.mp4"))).video_grid_thw.tolist() == [[3, 4, 6]]
    for given in (playlist.encode(), "list.m3u8"):
        with pytest.raises(MoejaxError, match="does not decode"):
            vl.prepare(chat(video(given)))


@pytest.mark.slow
def test_text_needs_neither_the_extra_nor_the_encoders(vl_folder):
    program = f"""
import sys, numpy, moejax
sys.modules.update(PIL=None, av=None)
lm = moejax.load({str(vl_folder)!r})
lm.generate([{{"role": "user", "content": "hi"}}], max_tokens=2)
assert "stored" not in vars(lm._encoders.source)
lm.prepare([{{"role": "user", "content": [{{"type": "image", "image": b""}}]}}])
"""
    complaint = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert complaint.endswith('pip install "moejax[media]"\n')


def test_half_a_wav_is_refused_wherever_its_open_file_stands():
    (file := BytesIO()).write(_half(sound_file(sound(3))))
    with pytest.raises(MoejaxError, match="cut short"):
        decoding.read_sound(file)

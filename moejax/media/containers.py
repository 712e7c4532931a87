"""Opening a file of sound or video with FFmpeg, which may read that file and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import av

from moejax.errors import MoejaxError

MOST_SECONDS = 3600
# A playlist names other files and addresses. Either setting alone refuses one.
_FORMATS = ("wav", "flac", "mp3", "ogg", "aac", "aiff", "mov", "matroska", "avi", "mpegts", "gif")
_SEALED = {"protocol_whitelist": "none", "format_whitelist": ",".join(_FORMATS)}
# Before 19, PyAV refuses a file whose tags are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
_SLACK_SECONDS, _SLACK_SHARE = 0.25, 0.1  # by which a header's duration may be too long


def require_duration(seconds: float) -> None:
    if seconds > MOST_SECONDS:
        raise MoejaxError(f"it lasts longer than the limit of {MOST_SECONDS:,} seconds")


def shortfall(stated: float, found: float) -> str | None:
    if found < stated * (1 - _SLACK_SHARE) - _SLACK_SECONDS:
        return f"it is cut short: it holds {found:.1f} of the {stated:.1f} seconds that its header gives"
    return None


@contextmanager
def opened_stream(file: BinaryIO, kind: str) -> Iterator[Any]:
    """The file's main stream of "audio" or "video", from its start."""
    file.seek(0)
    problem = f"it does not decode as any of {', '.join(_FORMATS)}"
    try:
        with av.open(file, "r", container_options=dict(_SEALED), **_ANY_TAGS) as container:
            if (stream := container.streams.best(kind)) is None or stream.codec_context is None:  # type: ignore[arg-type]
                raise MoejaxError(f"it has no {kind} stream that can be decoded")
            problem = "it does not decode to its end"
            yield stream
    except (av.FFmpegError, ValueError, OSError) as error:
        raise MoejaxError(f"{problem} (FFmpeg: {getattr(error, 'strerror', error)})") from error

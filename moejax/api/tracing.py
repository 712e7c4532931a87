"""From texts and corpora to the rows that a trace takes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from moejax.api.prompts import Points, Reader, is_chat
from moejax.data.forms import Chat
from moejax.data.records import Data, Record, blamed
from moejax.data.tokens import CONTEXT, Ids, Tokenizing, records_to_measure, require_sizes, stream_chunks
from moejax.decoder import Decoder
from moejax.errors import MoejaxError, require_integer
from moejax.inference import full_pass
from moejax.inference.trace import LoadTokenizer, Trace
from moejax.media.layout import Inputs, Media
from moejax.nn.points import depth_of, named_places, with_routing

Row = tuple[Ids, Media | None]


def _padded(rows: Sequence[Ids]) -> tuple[np.ndarray, np.ndarray]:
    """Ids and segments, with the padding on the right."""
    lengths = np.array([len(row) for row in rows])
    segments = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(segments.shape, np.int32)
    ids[segments] = np.concatenate(rows)
    return ids, segments


def rows_given(reader: Reader, given: Any, segments: Any) -> tuple[Any, Any, Media | None]:
    """Ids, segments and media. A list of texts or of chats becomes a padded batch."""
    if not (isinstance(given, list | tuple) and given and (isinstance(given[0], str) or is_chat(given[0]))):
        ids, media = reader.tokens(given)
        return ids, segments, media
    if segments is not None:
        raise MoejaxError("several texts or chats are padded for you, and take no segments")
    rows = []
    for number, each in enumerate(given, 1):
        with blamed(f"text {number}"):
            ids, media = reader.tokens(each)
            if media:
                raise MoejaxError("a chat with images, video or sound must be given by itself")
            rows.append(reader.runner.check_ids(ids, "it"))
    return *_padded(rows), None


def require_one_sequence_if_replayed(model: Decoder, count: int) -> None:
    if model.routing.replay is not None and count > 1:
        raise MoejaxError(
            "this view replays the routing of one sequence, and the data makes several, which would all take its "
            "experts; `compare(..., replay=True)` replays a reference's in each chunk"
        )


def _sequences(reader: Reader, tokenizing: Tokenizing, records: Iterable[Record], context: int | None) -> Iterator[Row]:
    def is_whole(record: Record) -> bool:
        return context is None and isinstance(record.content, Chat | Inputs)

    for whole, alike in groupby(records, is_whole):
        if not whole:
            chunks = stream_chunks(tokenizing, alike, int(context or min(CONTEXT, reader.runner.limit)))
            yield from ((ids, None) for ids in chunks)
            continue
        for place, content in alike:
            with blamed(place):
                if isinstance(content, Chat):
                    yield reader.tokens(content.messages, tools=content.tools, template=content.variables)
                else:
                    yield reader.tokens(content)


def sequences_of(reader: Reader, data: Data, context: int | None, chunks: int | None) -> Iterator[Row]:
    """Unless a context is given, a chat is a sequence of its own. All else is joined and cut."""
    model, count = reader.runner.model, 0
    require_sizes(context, chunks, shortest=1)
    tokenizing = Tokenizing(reader.tokenizer, model.config.vocabulary_size)
    for count, row in enumerate(islice(_sequences(reader, tokenizing, records_to_measure(data), context), chunks), 1):
        require_one_sequence_if_replayed(model, count)
        yield row
    if not count:
        raise MoejaxError("there is nothing to measure: the data is empty")


def _batches(rows: Iterable[Row], size: int) -> Iterator[tuple[Any, Any, Media | None]]:
    """Ids, segments and media. A sequence with media goes by itself."""
    for has_media, alike in groupby(rows, lambda row: row[1] is not None):
        while batch := list(islice(alike, 1 if has_media else size)):
            ids, segments = _padded([ids for ids, _ in batch])
            yield ids, None if has_media else segments, batch[0][1]


def traces(
    reader: Reader, rows: Iterable[Row], record: Points, batch_size: int, load_tokenizer: LoadTokenizer
) -> Iterator[Trace]:
    """The arguments are checked at once, and the rows only as the traces are asked for."""
    require_integer("batch_size", batch_size, 1, 1 << 16)
    config = reader.runner.model.config
    named = named_places(config, record)
    depth = depth_of(named) if named else None
    places = with_routing(config, named, depth)
    return (
        full_pass.trace(reader.runner, *batch, places, load_tokenizer, depth) for batch in _batches(rows, batch_size)
    )

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from moejax.text import TextStream


def pieces(tokens, stop=()):
    stream = TextStream(stop)
    return [*(stream.add(token) for token in tokens), stream.add(b"", last=True)], stream.stopped


def test_an_emoji_in_four_tokens_arrives_once():
    assert pieces([bytes([byte]) for byte in "🦙".encode()]) == (["", "", "", "🦙", ""], False)


def test_a_stop_string_across_three_tokens():
    assert pieces([b"aE", b"N", b"Db"], ["END"]) == (["a", "", "", ""], True)


def test_a_false_start_is_given_back():
    assert pieces([b"aE", b"N", b"x", b"EN"], ["END"]) == (["a", "", "ENx", "", "EN"], False)


@given(st.text("ab🦙é"), st.lists(st.text("ab🦙", min_size=1, max_size=3), max_size=3), st.sets(st.integers(0, 40)))
def test_it_does_not_matter_where_tokens_divide(text, stop, cuts):
    want = text
    for end in range(len(text), 0, -1):
        if lengths := [len(string) for string in stop if text[:end].endswith(string)]:
            want = text[: end - max(lengths)]
    data, edges = text.encode(), [0, *sorted(cuts), None]
    got, stopped = pieces([data[start:end] for start, end in pairwise(edges)], stop)
    assert ("".join(got), stopped) == (want, want != text)

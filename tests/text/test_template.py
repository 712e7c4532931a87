import pytest

from moejax import MoejaxError
from moejax.text import ChatTemplate

HELLO = [{"role": "user", "content": "hello"}]
ECHO = ChatTemplate("{% for m in messages %}[{{ m.content }}]{% endfor %}")


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'x' %}", "no loader"),
        ("{{ 'a' | center(10 ** 10) }}", "memory"),
        ("{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "memory"),
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}", "did not finish"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_bad_template_gives_a_message_and_harms_nothing(source, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        ChatTemplate(source).render(HELLO)
    assert ECHO.render(HELLO) == "[hello]"


def test_message_text_is_never_run_as_a_template():
    assert ECHO.render([{"role": "user", "content": "{{ 7 * 7 }}\n🦙"}]) == "[{{ 7 * 7 }}\n🦙]"


def test_null_content_and_text_parts():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert ECHO.render([{"role": "assistant", "content": None}, {"role": "user", "content": parts}]) == "[][ab]"


@pytest.mark.parametrize(
    "messages", [[], ["hello"], [{"content": "x"}], [{"role": "user", "content": 3}], [{"role": "user", "x": {1}}]]
)
def test_malformed_messages(messages):
    with pytest.raises(MoejaxError, match="message"):
        ECHO.render(messages)


def test_no_template_suggests_raw_text():
    with pytest.raises(MoejaxError, match="--raw"):
        ChatTemplate(None).render(HELLO)

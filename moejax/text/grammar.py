"""Holding a reply to a JSON schema, a regular expression or a tool call, through llguidance.

A grammar is the text of one in Lark's notation, so a request with one is still plain data. It covers the whole reply:
any reasoning, which is free, and then the answer.
"""

import json
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pydantic
from jaxtyping import Bool

from moejax.errors import GrammarError, MoejaxError, require_kind
from moejax.text.chat import Tool, function_of
from moejax.text.harmony import Channels, last_message
from moejax.text.markers import CALL, CHANNEL, CONSTRAIN, END, END_CALL, END_THINK, HARMONY, MESSAGE, START, TAGS, THINK
from moejax.text.message import last_turn, opens_reasoning
from moejax.text.tokenizer import Tokenizer

LONGEST_GRAMMAR = 1 << 20  # characters
_MOST_KEPT = 64
# Where any amount of white space is allowed, a sampled reply may never get past it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ASKING_FOR_MORE_KEYS = {"patternProperties", "minProperties"}
_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n *\d+ \|.*", re.DOTALL)


@dataclass(frozen=True)
class Constraint:
    """What an answer may be: any one of those that are given."""

    schema: Any = None
    regex: str | None = None
    tools: Sequence[Tool] = ()
    several_calls: bool = True


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema, and all those within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _parts(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _parts(list(named.values()))


def _without_invented_keys(schema: dict[str, Any]) -> dict[str, Any]:
    """An object may have any other keys unless its schema says not, and a model would go on making them up.

    A schema in which several parts describe one object is left alone, since each would shut out the others' keys.
    """

    def combines(part: dict[str, Any]) -> bool:
        kinds = len(part.keys() & {"anyOf", "oneOf", "allOf", "$ref"}) + bool(part.keys() & {"properties", "required"})
        return kinds > 1 or len(part.get("allOf", ())) > 1 or ("oneOf" in part and "discriminator" not in part)

    parts = list(_parts(schema := json.loads(json.dumps(schema, allow_nan=False))))  # of a copy
    for part in () if any(map(combines, parts)) else parts:
        listed = part.get("properties")
        if listed and set(part.get("required", ())) <= set(listed) and not part.keys() & _ASKING_FOR_MORE_KEYS:
            part.setdefault("additionalProperties", False)
    return schema


def _json_rule(schema: Any) -> str:
    """Makes a rule from a schema, given as a dict, as JSON text, or as a class that pydantic can describe."""
    try:
        if isinstance(schema, str):
            schema = json.loads(schema.removeprefix("\ufeff"))
        elif isinstance(schema, type):
            schema = pydantic.TypeAdapter(schema).json_schema()
        require_kind("the schema", schema, Mapping, "a dict or a pydantic class")
        options = {"x-guidance": _LAYOUT | schema.get("x-guidance", {})}
        return "%json " + json.dumps(_without_invented_keys({**schema, **options}))
    except (ValueError, TypeError, RecursionError, pydantic.PydanticUserError) as error:
        raise MoejaxError(f"the schema cannot be read as JSON: {str(error).splitlines()[0]}") from None


def _call_rules(tools: Sequence[Tool], controls: Mapping[str, str]) -> Iterator[str]:
    """Calls are in JSON, which `MessageParser` reads from any model. With `controls`, each is a message of gpt-oss."""
    for number, function in enumerate(map(function_of, tools)):
        parameters = function.get("parameters") or _NO_ARGUMENTS
        require_kind(f"the parameters of {function['name']}", parameters, Mapping, "a JSON schema")
        opening = f'{CALL}\n{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
        before, after = json.dumps(opening), json.dumps(f"}}\n{END_CALL}")
        if controls:
            header = json.dumps(f"commentary to=functions.{function['name']} ")
            before, after = f'{controls[CHANNEL]} {header} {controls[CONSTRAIN]} "json" {controls[MESSAGE]}', ""
        yield f"call_{number}: {before} arguments_{number} {after}"
        yield f"arguments_{number}: {_json_rule({**parameters, 'type': 'object'})}"
    yield "call: " + " | ".join(f"call_{number}" for number in range(len(tools)))


def _reasoning(tokenizer: Tokenizer, prompt: Sequence[int], is_chat: bool) -> str:
    """What comes before the answer. A model may open reasoning if its template knows of it, and has not closed it."""
    rest = r"thought /\n{0,2}/"
    if opens_reasoning(tokenizer, prompt):
        return rest
    may_think = (
        is_chat and END_THINK in str(tokenizer._template.source) and END_THINK not in last_turn(tokenizer, prompt)
    )
    return f"({json.dumps(THINK)} {rest})?" if may_think else ""


def _on_channels(channels: Channels, controls: Mapping[str, str], answers: Sequence[str]) -> str:
    """gpt-oss may write one message of analysis, and then its answer or one call."""
    if not (channels.in_header or channels.in_reasoning):  # the prompt has begun the answer
        if "call" in answers:
            raise MoejaxError("a tool call cannot be required of a reply that goes on with a message")
        return " | ".join(answers)
    final = f'{controls[CHANNEL]} "final" {controls[MESSAGE]}'
    rest = f'/(?s:.*)/ {controls[END]} {controls[START]} "assistant"'
    reasoning = rest if channels.in_reasoning else f'({controls[CHANNEL]} "analysis" {controls[MESSAGE]} {rest})?'
    return f"{reasoning} ({' | '.join(each if each == 'call' else f'{final} {each}' for each in answers)})"


def grammar_for(constraint: Constraint, tokenizer: Tokenizer, prompt: Sequence[int], is_chat: bool) -> str:
    """Builds and compiles the grammar, so that one which llguidance does not support is refused at once."""
    from llguidance import regex_to_lark

    answers, rules = [], [f"thought[lazy]: /(?s:.*){regex_to_lark(END_THINK)}/"]
    if constraint.schema is not None:
        answers.append("value")
        rules.append(f"value: {_json_rule(constraint.schema)}")
    if constraint.regex is not None:
        require_kind("regex", constraint.regex, str, "a str")
        tokenizer.encode(constraint.regex[:LONGEST_GRAMMAR])  # which says so if it is not valid Unicode
        answers.append(f"/{regex_to_lark(constraint.regex)}/")
    controls = (
        {name: f"<[{id_}]>" for name, id_ in tokenizer._harmony.items()} if last_message(tokenizer, prompt) else {}
    )
    if constraint.tools:
        answers.append(r'call ("\n" call)*' if constraint.several_calls and not controls else "call")
        rules += _call_rules(constraint.tools, controls)
    if controls:
        start = _on_channels(Channels(tokenizer, prompt), controls, answers)
    else:
        start = f"{_reasoning(tokenizer, prompt, is_chat)} ({' | '.join(answers)})"
    grammar = "\n".join([f"start: {start}", *rules])
    if len(grammar) > LONGEST_GRAMMAR:
        raise MoejaxError(f"the schema or regex has {len(grammar):,} characters, over the limit of {LONGEST_GRAMMAR:,}")
    _compiled(tokenizer, grammar)
    return grammar


class _Tokens:
    """A tokenizer as llguidance takes one. It gets one more token, which stands for all those that end a reply."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # A token with no bytes is never allowed.
        self.tokens = [tokenizer.token_bytes(id_, skip_special=True) for id_ in range(tokenizer.size)] + [b"<end>"]
        for tag in TAGS:  # which a reply shows even if they are control tokens
            if (id_ := tokenizer._added_id(tag)) is not None:
                self.tokens[id_] = tag.encode()
        self.eos_token_id, self.bos_token_id, self.special_token_ids = tokenizer.size, None, [tokenizer.size]
        for name in HARMONY if tokenizer._harmony else ():  # which only a grammar that names them allows
            self.tokens[tokenizer._harmony[name]] = name.encode()
            self.special_token_ids.append(tokenizer._harmony[name])
        self._of_byte = {data[0]: id_ for id_, data in enumerate(self.tokens) if len(data) == 1}
        self._tokenizer = weakref.proxy(tokenizer)  # Python could not collect a cycle that goes through llguidance

    def __call__(self, text: bytes) -> list[int]:
        """Where a grammar leaves no choice of text, only these tokens are allowed. They must not normalise it."""
        ids = self._tokenizer.encode(text.decode(errors="replace"), add_bos=False, parse_special=False)
        is_exact = b"".join(self.tokens[id_] for id_ in ids) == text
        return ids if is_exact else [self._of_byte[byte] for byte in text]


class _Compiler:
    """Compiles grammars for one tokenizer. It caches the latest, since a batch or an evaluation repeats a few."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(tokenizer)))
        self.compiled = lru_cache(maxsize=_MOST_KEPT)(self._compile)

    def _compile(self, grammar: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)
        if matcher.is_error():
            raise GrammarError(f"this schema or regex is not supported: {_reason(matcher)}")
        return matcher


_compilers: weakref.WeakKeyDictionary[Tokenizer, _Compiler] = weakref.WeakKeyDictionary()


def _compiled(tokenizer: Tokenizer, grammar: str) -> Any:
    """A matcher at its start, to be copied."""
    if tokenizer not in _compilers:
        _compilers[tokenizer] = _Compiler(tokenizer)
    return _compilers[tokenizer].compiled(grammar)


def _reason(matcher: Any) -> str:
    """The matcher's error, without its quotation of the generated grammar, which the user never wrote."""
    return " ".join(_PLACE_IN_GRAMMAR.sub("", matcher.get_error()).replace("^^", "").split())[:400]


class Guide:
    """Follows one reply through its grammar."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, end_ids: Set[int]) -> None:
        self._matcher, self._end_ids, self._any_end = _compiled(tokenizer, grammar).deep_copy(), end_ids, tokenizer.size

    def allowed(self) -> Bool[np.ndarray, " tokens"]:
        """Which tokens may come next. Those past the end of this may not."""
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little").view(bool)
        if self._matcher.is_error():
            raise GrammarError(f"the reply could not be held to its schema or regex: {_reason(self._matcher)}")
        allowed = bits[: self._any_end]
        allowed[[id_ for id_ in self._end_ids if id_ < len(allowed)]] = bits[self._any_end]
        return allowed

    def take(self, token: int) -> None:
        """Advances past a token. Any error is raised by the next call of `allowed`."""
        self._matcher.consume_token(token)

"""The tokenizer in a GGUF file's metadata, which tokenizes as the model's own folder does."""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken

from moejax.checkpoints.gguf.names import OWN_TOKENIZER
from moejax.checkpoints.splitting import SPLITTING, Splitting, names_of
from moejax.checkpoints.vocabulary import (
    DEFAULT,
    begin_with,
    blaming,
    byte_level_bpe,
    chat_template,
    templates_by_name,
)
from moejax.errors import CheckpointError
from moejax.nn.config import ModelConfig
from moejax.settings import Settings, judge_unread, parse_json
from moejax.text import Tokenizer

_NAMED = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}  # by transformers, and by GGUF
_TEMPLATE = "tokenizer.chat_template"
_HARMLESS = (
    "ggml.*_token_id",
    "ggml.*_token_ids",
    "ggml.scores",
    "ggml.token_type_count",
    "chat_templates",
    "huggingface.json",
)
_OPTIONS_OF_BPE = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")


def _templates(settings: Settings) -> dict[str, str]:
    keys = {key.removeprefix(f"{_TEMPLATE}."): key for key in settings.values if key.startswith(f"{_TEMPLATE}.")}
    by_name = {name: settings.get(key, str, "") for name, key in {DEFAULT: _TEMPLATE, **keys}.items()}
    return {name: source for name, source in by_name.items() if source}


def tokenizer_from_gguf(settings: Settings) -> Tokenizer:
    vocabulary = settings.under("tokenizer.ggml.")
    own = parse_json(settings.path, settings.get(OWN_TOKENIZER, str, "{}"))
    vocabulary.choice("model", ["gpt2"])
    rule = vocabulary.look_up("pre", SPLITTING)
    rule = rule._replace(nfc=own.get("nfc", bool, rule.nfc), whole_words=own.get("whole_words", bool, rule.whole_words))
    tokens = vocabulary.get_list("tokens", str)
    types = vocabulary.get_list("token_type", int, [TokenType.NORMAL.value] * len(tokens))
    named = {
        f"{name}_token": tokens[id_]
        for name, key in _NAMED.items()
        if 0 <= (id_ := vocabulary.get(f"{key}_token_id", int, -1)) < len(tokens)
    }
    with blaming(settings.path):
        ids = {token: id_ for id_, token in enumerate(tokens)}
        bpe = byte_level_bpe(ids, vocabulary.get_list("merges", str, []), rule)
        marked = [(id_, kind) for id_, kind in enumerate(types) if kind != TokenType.NORMAL]
        bpe.add_tokens([
            AddedToken(tokens[id_], special=kind == TokenType.CONTROL, normalized=False)
            for id_, kind in marked
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ])  # fmt: skip
        if vocabulary.get("add_bos_token", bool, False):
            begin_with(bpe, vocabulary.get("bos_token_id", int))
    template = chat_template(_templates(settings), named | own.get("special_tokens", dict, {}))
    judge_unread(settings.under("tokenizer."), _HARMLESS, strict=["ggml.*"])
    return Tokenizer(bpe, template, [id_ for id_, kind in marked if kind == TokenType.UNUSED])


def _require_expressible(bpe: dict[str, Any], rule: Splitting) -> None:
    lost = [option for option in _OPTIONS_OF_BPE if bpe["model"].get(option)]
    lost += [flag for flag in ("lstrip", "rstrip", "single_word") if any(token[flag] for token in bpe["added_tokens"])]
    if bpe["model"].get("ignore_merges") and not rule.whole_words:
        lost.append("ignore_merges")
    if _normalisers(bpe) - {"NFC"}:
        lost.append("normalizer")
    if lost:
        raise CheckpointError(f"GGUF cannot hold this tokenizer's {' or '.join(lost)}; the other formats can")


def _normalisers(bpe: dict[str, Any]) -> set[str]:
    described = bpe["normalizer"]
    return {step["type"] for step in described.get("normalizers", [described])} if described else set()


def _template_keys(tokenizer: Tokenizer) -> dict[str, Any]:
    by_name = templates_by_name(tokenizer._template)
    default = by_name.pop(DEFAULT, None)
    others = {re.sub(r"[^A-Za-z0-9]", "_", name): source for name, source in by_name.items()}  # as llama.cpp has them
    return {_TEMPLATE: default, f"{_TEMPLATE}s": list(others)} | {f"{_TEMPLATE}.{n}": s for n, s in others.items()}


def _splitting_name(tokenizer: Tokenizer, normalises: bool) -> str:
    splitter = tokenizer._bpe.pre_tokenizer
    if not (names := names_of(splitter) if splitter else []):
        raise CheckpointError(f"GGUF cannot hold this tokenizer: it splits text by none of {', '.join(SPLITTING)}")
    return min(names, key=lambda name: SPLITTING[name].nfc != normalises)


def tokenizer_as_gguf(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, Any]:
    """Returns the keys that `tokenizer_from_gguf` reads."""
    text, settings = tokenizer._serialise()
    bpe, size = json.loads(text), config.vocabulary_size
    if (kind := bpe["model"]["type"]) != "BPE":
        raise CheckpointError(f"GGUF cannot hold this tokenizer: it must be BPE, not {kind}")
    entries = {id_: (token, TokenType.NORMAL) for token, id_ in bpe["model"]["vocab"].items()}
    for added in bpe["added_tokens"]:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if max(entries) >= size:
        raise CheckpointError(f"GGUF cannot hold this tokenizer: it must have at most the model's {size:,} ids")
    name = _splitting_name(tokenizer, bool(_normalisers(bpe)))
    _require_expressible(bpe, rule := SPLITTING[name])
    entries |= {id_: (entries[id_][0], TokenType.UNUSED) for id_ in settings["unused_ids"] if id_ in entries}
    tokens, types = zip(*(entries.get(id_, (f"[PAD{id_}]", TokenType.UNUSED)) for id_ in range(size)), strict=True)
    ids = {token: id_ for id_, token in enumerate(tokens)}
    named, first = settings["special_tokens"], tokenizer.encode("")
    keys = {
        "model": "gpt2",
        "pre": name,
        "tokens": list(tokens),
        "token_type": [kind.value for kind in types],
        "merges": [" ".join(pair) for pair in bpe["model"]["merges"]],
        "add_bos_token": bool(first),
        **{f"{key}_token_id": ids.get(named.get(f"{name}_token")) for name, key in _NAMED.items()},
        **({"bos_token_id": first[0]} if first else {}),
    }
    own: dict[str, Any] = {}
    if (nfc := bool(_normalisers(bpe))) != rule.nfc:
        own["nfc"] = nfc
    if rule.whole_words and not bpe["model"].get("ignore_merges"):
        own["whole_words"] = False
    if others := {key: token for key, token in named.items() if key.removesuffix("_token") not in _NAMED}:
        own["special_tokens"] = others
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _template_keys(tokenizer)
    return keys | ({OWN_TOKENIZER: json.dumps(own)} if own else {})

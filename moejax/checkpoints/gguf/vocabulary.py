"""The tokenizer in a GGUF file's metadata, which tokenizes as llama.cpp does."""

import json
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, processors

from moejax.checkpoints.settings import Settings
from moejax.checkpoints.vocabulary import SPLITTING, blaming, byte_level_bpe
from moejax.errors import CheckpointError
from moejax.model import ModelConfig
from moejax.text import ChatTemplate, Tokenizer

_NAMED = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}  # by transformers, and by GGUF


def tokenizer_from_gguf(settings: Settings) -> Tokenizer:
    vocabulary = settings.under("tokenizer.ggml.")
    vocabulary.choice("model", ["gpt2"])
    pattern, then_gpt2 = vocabulary.look_up("pre", SPLITTING)
    tokens = vocabulary.get_list("tokens", str)
    types = vocabulary.get_list("token_type", int, [TokenType.NORMAL.value] * len(tokens))
    named = {
        f"{name}_token": tokens[id_]
        for name, key in _NAMED.items()
        if 0 <= (id_ := vocabulary.get(f"{key}_token_id", int, -1)) < len(tokens)
    }
    with blaming(settings.path):
        ids = {token: id_ for id_, token in enumerate(tokens)}
        bpe = byte_level_bpe(ids, vocabulary.get_list("merges", str, []), pattern, then_gpt2)
        marked = [(id_, kind) for id_, kind in enumerate(types) if kind != TokenType.NORMAL]
        bpe.add_tokens([
            AddedToken(tokens[id_], special=kind == TokenType.CONTROL, normalized=False)
            for id_, kind in marked
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ])  # fmt: skip
        if vocabulary.get("add_bos_token", bool, False):
            bos = {"id": "bos", "ids": [vocabulary.get("bos_token_id", int)], "tokens": ["bos"]}
            bpe.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[bos])
    template = ChatTemplate(settings.get("tokenizer.chat_template", str, None), named)
    return Tokenizer(bpe, template, [id_ for id_, kind in marked if kind == TokenType.UNUSED])


def _splitting_name(description: dict[str, Any], family: str) -> str:
    steps = description.get("pretokenizers", [description])
    patterns = [
        step["pattern"].get("Regex") if step.get("type") == "Split" else step.get("type") for step in steps[:-1]
    ]
    if steps[-1].get("type") == "ByteLevel" and not steps[-1]["add_prefix_space"]:
        for name, (pattern, then_gpt2) in SPLITTING.items():
            if (patterns, steps[-1]["use_regex"]) == ([pattern], then_gpt2):
                return name
        if steps[-1]["use_regex"] and patterns in ([], ["Digits"]):
            return "refact" if patterns or family == "granitemoe" else "gpt-2"  # as llama.cpp's converter has it
    raise CheckpointError(f"GGUF cannot hold this tokenizer: it splits text by none of {', '.join(SPLITTING)}")


def tokenizer_as_gguf(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, Any]:
    """The keys that `tokenizer_from_gguf` reads."""
    text, settings = tokenizer._serialise()
    bpe, size = json.loads(text), config.vocabulary_size
    entries = {id_: (token, TokenType.NORMAL) for token, id_ in bpe["model"]["vocab"].items()}
    for added in bpe["added_tokens"]:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if bpe["model"]["type"] != "BPE" or max(entries) >= size:
        raise CheckpointError(f"GGUF cannot hold this tokenizer: it must be BPE, with at most the model's {size:,} ids")
    entries |= {id_: (entries[id_][0], TokenType.UNUSED) for id_ in settings["unused_ids"] if id_ in entries}
    tokens, types = zip(*(entries.get(id_, (f"[PAD{id_}]", TokenType.UNUSED)) for id_ in range(size)), strict=True)
    ids = {token: id_ for id_, token in enumerate(tokens)}
    named, first = settings["special_tokens"], tokenizer.encode("")
    keys = {
        "model": "gpt2",
        "pre": _splitting_name(bpe["pre_tokenizer"] or {}, config.family),
        "tokens": list(tokens),
        "token_type": [kind.value for kind in types],
        "merges": [" ".join(pair) for pair in bpe["model"]["merges"]],
        "add_bos_token": bool(first),
        **{f"{key}_token_id": ids.get(named.get(f"{name}_token")) for name, key in _NAMED.items()},
        **({"bos_token_id": first[0]} if first else {}),
    }
    template = {"tokenizer.chat_template": settings["chat_template"]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template

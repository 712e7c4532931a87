"""The tokenizer in a Hugging Face folder, which tokenizes as transformers does."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers

from moejax.checkpoints.held_files import TextCopies
from moejax.checkpoints.splitting import SPLITTING
from moejax.checkpoints.vocabulary import (
    DEFAULT,
    begin_with,
    blaming,
    byte_level_bpe,
    chat_template,
    templates_by_name,
)
from moejax.errors import CheckpointError
from moejax.settings import Settings, judge_unread
from moejax.text import Tokenizer

_MORE_TEMPLATES = "additional_chat_templates/"
_FILES = (
    "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", f"{_MORE_TEMPLATES}*.jinja",
)  # fmt: skip
_OLDER_FILES = ("vocab.json", "merges.txt")
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # which takes all its rules from tokenizer.json
_USUAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_LISTS_OF_TOKENS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
# They are about batches, files or the processor, or transformers passes over them for byte-level BPE.
_HARMLESS = (
    "_*", "*_class", "*_file", "*max_length", "pad*", "truncation*", "stride", "model_input_names", "errors", "backend",
    "is_local", "local_files_only", "from_slow", "legacy", "use_fast", "vocab_size", "clean_up_tokenization_spaces",
    "pretokenize_regex", "*_pixels", "image_*", "video_*", "audio_*", "tool_parser_type", "unsloth*", "chat_template",
    "fix_mistral_regex", "trust_remote_code", "response_schema", "response_template",
)  # fmt: skip


def _templates(files: TextCopies, settings: Settings) -> dict[str, str]:
    """Returns the chat templates by name. As in transformers, files of their own overrule the config."""
    by_name = {PurePosixPath(name).stem: files.text(name) for name in files.names if name.startswith(_MORE_TEMPLATES)}
    if "chat_template.jinja" in files.names:
        by_name[DEFAULT] = files.text("chat_template.jinja")
    if by_name:
        return by_name
    stated = settings if settings.take("chat_template") else files.json("chat_template.json")
    if isinstance(templates := stated.take("chat_template"), list):
        return {entry.get("name", str): entry.get("template", str) for entry in stated.tables("chat_template")}
    if isinstance(templates, dict):
        return {name: stated.table("chat_template").get(name, str) for name in templates}
    return {DEFAULT: stated.get("chat_template", str)} if templates else {}


def _is_qwen35(files: TextCopies, settings: Settings) -> bool:
    """Qwen3.5's folders name Qwen2's class, so a copy saved through it has Qwen2's pattern in tokenizer.json."""
    model_type, class_ = files.json("config.json").get("model_type", str, ""), settings.get("tokenizer_class", str, "")
    return model_type.startswith(("qwen3_5", "qwen4")) or class_.startswith("Qwen3_5Tokenizer")


def _qwen_from_parts(files: TextCopies, settings: Settings) -> tokenizers.Tokenizer:
    """Builds the tokenizer of a folder without a tokenizer.json. transformers then takes the rules from the class."""
    if not _is_qwen35(files, settings):
        settings.choice("tokenizer_class", ["Qwen2Tokenizer", "Qwen2TokenizerFast"])
    merges = [line for line in files.text("merges.txt").splitlines() if line and not line.startswith("#version")]
    bpe = byte_level_bpe(dict(files.json("vocab.json").values), merges, SPLITTING["qwen2"])
    bpe.decoder = decoders.ByteLevel()
    return bpe


def _names_a_token(key: str) -> bool:
    return key.endswith("_token") and not key.startswith(("add_", "use_"))


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _add_tokens(bpe: tokenizers.Tokenizer, files: TextCopies, settings: Settings) -> dict[str, str]:
    """Registers the added and special tokens. Returns those that have names, such as `eos_token`."""
    added = sorted(settings.get("added_tokens_decoder", dict, {}).items(), key=lambda item: int(item[0]))
    stated = {key: settings.take(key) for key in settings.values if key in _LISTS_OF_TOKENS or _names_a_token(key)}
    if not added:  # older folders have two files for this
        stated |= files.json("special_tokens_map.json").values
    named = {key: _content(token) for key, token in stated.items() if _names_a_token(key) and token}
    special = list(named.values())
    for tokens in filter(None, map(stated.get, _LISTS_OF_TOKENS)):
        named |= {key: _content(token) for key, token in tokens.items()} if isinstance(tokens, dict) else {}
        special += map(_content, tokens.values() if isinstance(tokens, dict) else tokens)
    bpe.add_tokens([AddedToken(**{k: v for k, v in token.items() if k != "__type"}) for _, token in added])
    if not added:
        older = files.json("added_tokens.json").values
        new = [text for text in sorted(older, key=older.__getitem__) if bpe.token_to_id(text) is None]
        bpe.add_tokens([AddedToken(text, special=text in special, normalized=False) for text in new])
    # Some GGUF files name a comma as their first token, and text must not be split there.
    known = {token.content for token in bpe.get_added_tokens_decoder().values()}
    bpe.add_special_tokens([text for text in dict.fromkeys(special) if text not in known and len(text) > 1])
    return named


def _mark_the_ends(bpe: tokenizers.Tokenizer, files: TextCopies, settings: Settings, bos: str | None) -> None:
    begins = settings.get("add_bos_token", bool, None)
    if begins and bos and "tokenizer.json" not in files.names and (id_ := bpe.token_to_id(bos)) is not None:
        begin_with(bpe, id_)
    marks = bpe.encode("a").special_tokens_mask
    if marks[-1:] == [1]:
        raise CheckpointError(f"{files.folder / 'tokenizer.json'}: post_processor ends every text, so none could go on")
    if bos and begins not in (None, marks[:1] == [1]):  # transformers 4 and llama.cpp follow one, and 5 the other
        raise settings.error("add_bos_token", f"is {begins}, but tokenizer.json says otherwise; make them agree")


def _read_tokenizer(files: TextCopies) -> Tokenizer:
    path, settings = files.folder / "tokenizer.json", files.json("tokenizer_config.json")
    whole = path.name in files.names
    with blaming(path if whole else files.folder):
        bpe = tokenizers.Tokenizer.from_str(files.text(path.name)) if whole else _qwen_from_parts(files, settings)
    if not isinstance(bpe.decoder, decoders.ByteLevel):
        raise CheckpointError(f"{path} is not a byte-level BPE tokenizer, the only kind that moejax supports")
    if _is_qwen35(files, settings):  # as in transformers, whatever the files say, `pretokenize_regex` included
        bpe.normalizer, bpe.pre_tokenizer = normalizers.NFC(), SPLITTING["qwen35"].splitter()
    with blaming(settings.path):
        named = _add_tokens(bpe, files, settings)
        tokenizer = Tokenizer(bpe, chat_template(_templates(files, settings), named))
        _mark_the_ends(bpe, files, settings, named.get("bos_token"))
    judge_unread(settings, _HARMLESS)
    return tokenizer


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    if not (load := tokenizer_loader(folder)):
        raise CheckpointError(f"{folder} has no tokenizer.json")
    return load()


def tokenizer_loader(folder: Path) -> Callable[[], Tokenizer] | None:
    """The files are read now, and parsed when it is called. None if the folder has no vocabulary."""
    files = TextCopies(folder, _FILES if (folder / "tokenizer.json").exists() else _FILES + _OLDER_FILES)
    return partial(_read_tokenizer, files) if {"tokenizer.json", "vocab.json"} & set(files.names) else None


def tokenizer_as_files(tokenizer: Tokenizer) -> tuple[str, dict[str, Any]]:
    """The tokenizer.json and the tokenizer_config.json that transformers and `tokenizer_from_folder` read."""
    text, settings = tokenizer._serialise()
    bpe, unused, template = json.loads(text), set(settings["unused_ids"]), settings["chat_template"]
    vocabulary, added = bpe["model"]["vocab"], {token["content"] for token in bpe["added_tokens"]}
    if unused:  # GGUF pads a vocabulary with made-up tokens, which transformers would print
        last = max(set(vocabulary.values()) - unused)
        bpe["model"]["vocab"] = {token: id_ for token, id_ in vocabulary.items() if id_ <= last}
    with blaming(Path("the model")):
        rebuilt = tokenizers.Tokenizer.from_str(json.dumps(bpe))
    rebuilt.decoder = decoders.ByteLevel()
    # transformers splits text at every named token, and a GGUF file may name an ordinary one, such as a comma.
    named = {
        key: token for key, token in settings["special_tokens"].items() if token in added or key in (template or "")
    }
    if others := {key: named.pop(key) for key in list(named) if key not in _USUAL_TOKENS}:
        named["extra_special_tokens"] = others
    by_name = templates_by_name(tokenizer._template)
    if by_name.keys() - {DEFAULT}:
        template = [{"name": name, "template": source} for name, source in by_name.items()]
    # Qwen's own class would put its rules for splitting in the place of the file's.
    plain = {"tokenizer_class": _PLAIN_CLASS, "model_input_names": ["input_ids", "attention_mask"]}
    return rebuilt.to_str(), plain | named | {"clean_up_tokenization_spaces": False, "chat_template": template}

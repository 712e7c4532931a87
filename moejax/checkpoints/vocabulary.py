"""Building the tokenizer: as llama.cpp does from a GGUF file, as transformers does from a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from moejax.checkpoints.settings import Settings, read_json, read_text
from moejax.errors import CheckpointError
from moejax.model import ModelConfig
from moejax.text import ChatTemplate, Tokenizer

_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35 = (  # combining marks count as letters
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By `tokenizer.ggml.pre`: a pattern to split on, and whether GPT-2's own follows it.
_SPLITTING = {"qwen2": (_QWEN2, False), "qwen35": (_QWEN35, False), "refact": (r"\p{N}", True), "gpt-2": (r"\z", True)}
_PLAIN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_NAMED = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}  # by transformers, and by GGUF


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, KeyboardInterrupt):
        raise
    except BaseException as error:  # tokenizers raises plain exceptions, and Rust panics
        raise CheckpointError(f"{path}: the tokenizer is damaged: {error}") from error


def _splitter(pattern: str, then_gpt2: bool) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence([
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=then_gpt2),
    ])  # fmt: skip


def _byte_level_bpe(ids: dict[str, int], merges: list[str], pattern: str, then_gpt2: bool) -> tokenizers.Tokenizer:
    bpe = tokenizers.Tokenizer(models.BPE(ids, [merge.partition(" ")[::2] for merge in merges]))
    bpe.pre_tokenizer = _splitter(pattern, then_gpt2)
    return bpe


def tokenizer_from_gguf(settings: Settings) -> Tokenizer:
    vocabulary = settings.under("tokenizer.ggml.")
    vocabulary.one_of("model", {"gpt2": None})
    pattern, then_gpt2 = vocabulary.one_of("pre", _SPLITTING)
    tokens = vocabulary.get_list("tokens", str)
    types = vocabulary.get_list("token_type", int, [TokenType.NORMAL.value] * len(tokens))
    named = {
        f"{name}_token": tokens[id_]
        for name, key in _NAMED.items()
        if 0 <= (id_ := vocabulary.get(f"{key}_token_id", int, -1)) < len(tokens)
    }
    with _blaming(settings.path):
        ids = {token: id_ for id_, token in enumerate(tokens)}
        bpe = _byte_level_bpe(ids, vocabulary.get_list("merges", str, []), pattern, then_gpt2)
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


def byte_tokenizer() -> Tokenizer:
    """Token i is byte i. Then come the end of a text, and the two tokens of a plain chat template."""
    ids = {char: byte for byte, char in gguf.vocab.bytes_to_unicode().items()}
    bpe = _byte_level_bpe(ids, [], *_SPLITTING["gpt-2"])
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return Tokenizer(bpe, ChatTemplate(_PLAIN_TEMPLATE, {"eos_token": "<|endoftext|>"}))


def _splitting_name(description: dict[str, Any], family: str) -> str:
    steps = description.get("pretokenizers", [description])
    patterns = [
        step["pattern"].get("Regex") if step.get("type") == "Split" else step.get("type") for step in steps[:-1]
    ]
    if steps[-1].get("type") == "ByteLevel" and not steps[-1]["add_prefix_space"]:
        for name, (pattern, then_gpt2) in _SPLITTING.items():
            if (patterns, steps[-1]["use_regex"]) == ([pattern], then_gpt2):
                return name
        if steps[-1]["use_regex"] and patterns in ([], ["Digits"]):
            return "refact" if patterns or family == "granitemoe" else "gpt-2"  # as llama.cpp's converter has it
    raise CheckpointError(f"GGUF cannot hold this tokenizer: it splits text by none of {', '.join(_SPLITTING)}")


def tokenizer_as_gguf(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, Any]:
    """The keys that `tokenizer_from_gguf` reads."""
    text, settings = tokenizer.serialise()
    bpe, size = json.loads(text), config.vocabulary_size
    entries = {id_: (token, TokenType.NORMAL) for token, id_ in bpe["model"]["vocab"].items()}
    for added in bpe["added_tokens"]:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if bpe["model"]["type"] != "BPE" or max(entries) >= size:
        raise CheckpointError(f"GGUF cannot hold this tokenizer: it must be BPE, with at most the model's {size:,} ids")
    entries |= {id_: (entries[id_][0], TokenType.UNUSED) for id_ in settings["unused_ids"] if id_ in entries}
    tokens, types = zip(*(entries.get(id_, (f"[PAD{id_}]", TokenType.UNUSED)) for id_ in range(size)), strict=True)
    ids, named, first = (
        {token: id_ for id_, token in enumerate(tokens)},
        settings["special_tokens"],
        tokenizer.encode(""),
    )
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
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": settings["chat_template"]
    }


def tokenizer_as_files(tokenizer: Tokenizer) -> tuple[str, dict[str, Any]]:
    """The tokenizer.json and the tokenizer_config.json that transformers and `tokenizer_from_folder` read."""
    text, settings = tokenizer.serialise()
    bpe, unused, template = json.loads(text), set(settings["unused_ids"]), settings["chat_template"]
    vocabulary, added = bpe["model"]["vocab"], {token["content"] for token in bpe["added_tokens"]}
    if unused:  # GGUF pads a vocabulary with made-up tokens, which transformers would print
        last = max(set(vocabulary.values()) - unused)
        bpe["model"]["vocab"] = {token: id_ for token, id_ in vocabulary.items() if id_ <= last}
    with _blaming(Path("the model")):
        rebuilt = tokenizers.Tokenizer.from_str(json.dumps(bpe))
    rebuilt.decoder = decoders.ByteLevel()
    # transformers splits text at every named token, and a GGUF file may name an ordinary one, such as a comma.
    named = {
        key: token for key, token in settings["special_tokens"].items() if token in added or key in (template or "")
    }
    # Qwen's own class would put its rules for splitting in the place of the file's.
    plain = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    return rebuilt.to_str(), plain | named | {"clean_up_tokenization_spaces": False, "chat_template": template}


def _template_source(folder: Path, settings: Settings) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    if isinstance(templates := settings.values.get("chat_template"), list):
        return {template["name"]: template["template"] for template in templates}.get("default")
    of_processor = read_json(folder / "chat_template.json", optional=True).get("chat_template", str, None)
    return settings.get("chat_template", str, of_processor)


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "vocab.json"))


def _is_qwen35(folder: Path, settings: Settings) -> bool:
    """Its folders name Qwen2's class, so a copy saved through that class has Qwen2's pattern in tokenizer.json."""
    model_type = read_json(folder / "config.json", optional=True).get("model_type", str, "")
    return model_type.startswith("qwen3_5") or settings.get("tokenizer_class", str, "").startswith("Qwen3_5Tokenizer")


def _qwen_from_parts(folder: Path, settings: Settings) -> tokenizers.Tokenizer:
    """For a folder without a tokenizer.json, whose rules transformers then takes from the class."""
    if not _is_qwen35(folder, settings):
        settings.one_of("tokenizer_class", dict.fromkeys(["Qwen2Tokenizer", "Qwen2TokenizerFast"]))
    merges = [
        line for line in read_text(folder / "merges.txt").splitlines() if line and not line.startswith("#version")
    ]
    bpe = _byte_level_bpe(dict(read_json(folder / "vocab.json").values), merges, *_SPLITTING["qwen2"])
    bpe.normalizer, bpe.decoder = normalizers.NFC(), decoders.ByteLevel()
    return bpe


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    path, settings = folder / "tokenizer.json", read_json(folder / "tokenizer_config.json", optional=True)
    with _blaming(path if path.exists() else folder):
        bpe = tokenizers.Tokenizer.from_str(read_text(path)) if path.exists() else _qwen_from_parts(folder, settings)
    if not isinstance(bpe.decoder, decoders.ByteLevel):
        raise CheckpointError(f"{path} is not a byte-level BPE tokenizer, the only kind that moejax supports")
    if _is_qwen35(folder, settings):  # as in transformers, whatever the files say, `pretokenize_regex` included
        bpe.normalizer, bpe.pre_tokenizer = normalizers.NFC(), _splitter(*_SPLITTING["qwen35"])
    with _blaming(settings.path):
        added = sorted(settings.get("added_tokens_decoder", dict, {}).items(), key=lambda item: int(item[0]))
        bpe.add_tokens([AddedToken(**token) for _, token in added])
        named = {
            key: token["content"] if isinstance(token, dict) else token
            for key in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := settings.values.get(key))
        }
        return Tokenizer(bpe, ChatTemplate(_template_source(folder, settings), named))


def tokenizer_from_saved(path: Path, settings: Settings) -> Tokenizer:
    """Undoes `Tokenizer.serialise`."""
    template = ChatTemplate(settings.get("chat_template", str, None), settings.get("special_tokens", dict))
    with _blaming(path):
        return Tokenizer(tokenizers.Tokenizer.from_str(read_text(path)), template, settings.get_list("unused_ids", int))

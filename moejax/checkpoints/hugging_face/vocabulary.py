"""The tokenizer in a Hugging Face folder, which tokenizes as transformers does."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers

from moejax.checkpoints.settings import Settings, read_json, read_text
from moejax.checkpoints.vocabulary import SPLITTING, blaming, byte_level_bpe, splitter
from moejax.errors import CheckpointError
from moejax.text import ChatTemplate, Tokenizer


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
        settings.choice("tokenizer_class", ["Qwen2Tokenizer", "Qwen2TokenizerFast"])
    merges = [
        line for line in read_text(folder / "merges.txt").splitlines() if line and not line.startswith("#version")
    ]
    bpe = byte_level_bpe(dict(read_json(folder / "vocab.json").values), merges, *SPLITTING["qwen2"])
    bpe.normalizer, bpe.decoder = normalizers.NFC(), decoders.ByteLevel()
    return bpe


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    path, settings = folder / "tokenizer.json", read_json(folder / "tokenizer_config.json", optional=True)
    with blaming(path if path.exists() else folder):
        bpe = tokenizers.Tokenizer.from_str(read_text(path)) if path.exists() else _qwen_from_parts(folder, settings)
    if not isinstance(bpe.decoder, decoders.ByteLevel):
        raise CheckpointError(f"{path} is not a byte-level BPE tokenizer, the only kind that moejax supports")
    if _is_qwen35(folder, settings):  # as in transformers, whatever the files say, `pretokenize_regex` included
        bpe.normalizer, bpe.pre_tokenizer = normalizers.NFC(), splitter(*SPLITTING["qwen35"])
    with blaming(settings.path):
        added = sorted(settings.get("added_tokens_decoder", dict, {}).items(), key=lambda item: int(item[0]))
        bpe.add_tokens([AddedToken(**token) for _, token in added])
        named = {
            key: token["content"] if isinstance(token, dict) else token
            for key in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := settings.values.get(key))
        }
        return Tokenizer(bpe, ChatTemplate(_template_source(folder, settings), named))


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
    # Qwen's own class would put its rules for splitting in the place of the file's.
    plain = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    return rebuilt.to_str(), plain | named | {"clean_up_tokenization_spaces": False, "chat_template": template}

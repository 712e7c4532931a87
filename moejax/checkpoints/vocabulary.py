"""What the tokenizers of all formats share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import tokenizers
from tokenizers import models, normalizers, processors

from moejax.checkpoints.splitting import SPLITTING, Splitting
from moejax.errors import CheckpointError
from moejax.text import ChatTemplate, Tokenizer

# A checkpoint may have several chat templates, by name.

DEFAULT, _FOR_TOOLS = "default", "tool_use"


@dataclass(frozen=True)
class _NamedTemplates(ChatTemplate):
    by_name: Mapping[str, str] = field(default_factory=dict)


def _as_branch(source: str) -> str:
    """Wraps a template for use inside an `if`. Jinja drops a final newline, and white space that touches a tag."""
    return "\n" + source.removesuffix("\n").removesuffix("\r") + '{{ "" }}'


def chat_template(by_name: Mapping[str, str], special_tokens: Mapping[str, str]) -> ChatTemplate:
    """As in transformers and llama.cpp, `tool_use` renders a chat that has tools, and `default` any other."""
    source = by_name.get(DEFAULT)
    if _FOR_TOOLS in by_name:
        otherwise = source or "{{ raise_exception('it has a template only for chats with tools') }}"
        source = (
            f"{{% if tools is defined and tools is not none %}}{_as_branch(by_name[_FOR_TOOLS])}"
            f"{{% else %}}{_as_branch(otherwise)}{{% endif %}}"
        )
    if by_name.keys() <= {DEFAULT}:
        return ChatTemplate(source, special_tokens)
    return _NamedTemplates(source, special_tokens, by_name=by_name)


def templates_by_name(template: ChatTemplate) -> dict[str, str]:
    """Undoes `chat_template`, for saving."""
    if isinstance(template, _NamedTemplates):
        return dict(template.by_name)
    return {DEFAULT: template.source} if template.source else {}


# What the tokenizers of all file formats are built from, and one for a model that has no file.

_PLAIN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, KeyboardInterrupt):
        raise
    except BaseException as error:  # tokenizers raises plain exceptions, and Rust panics
        raise CheckpointError(f"{path}: the tokenizer is damaged: {error}") from error


def byte_level_bpe(ids: dict[str, int], merges: list[str], rule: Splitting) -> tokenizers.Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    bpe = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=rule.whole_words))
    bpe.pre_tokenizer = rule.splitter()
    if rule.nfc:
        bpe.normalizer = normalizers.NFC()
    return bpe


def begin_with(bpe: tokenizers.Tokenizer, token_id: int) -> None:
    bos = {"id": "bos", "ids": [token_id], "tokens": ["bos"]}
    bpe.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[bos])


def byte_tokenizer() -> Tokenizer:
    """Token i is byte i. Then come the end of a text, and the two tokens of a plain chat template."""
    ids = {char: byte for byte, char in gguf.vocab.bytes_to_unicode().items()}
    bpe = byte_level_bpe(ids, [], SPLITTING["gpt-2"])
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return Tokenizer(bpe, ChatTemplate(_PLAIN_TEMPLATE, {"eos_token": "<|endoftext|>"}))

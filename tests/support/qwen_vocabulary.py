"""Qwen3's real vocabulary, rebuilt from the ranks in `qwen.tiktoken`."""

import base64
from functools import cache

import gguf

_CONTROL = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end "
    "vision_start vision_end vision_pad image_pad video_pad"
)
_CODE = "fim_prefix fim_middle fim_suffix fim_pad repo_name file_sep"
ADDED = [
    *(f"<|{name}|>" for name in _CONTROL.split()),
    *("<tool_call>", "</tool_call>"),
    *(f"<|{name}|>" for name in _CODE.split()),
    *("<tool_response>", "</tool_response>", "<think>", "</think>"),
]
SIZE = 151936
THAI_IDS = {"qwen2": [35884, 47171, 20184, 47171], "qwen35": [130742]}  # by llama.cpp


def _last_merge(token, ranks):
    pieces = [bytes([byte]) for byte in token]
    while len(pieces) > 2:
        at = min(range(len(pieces) - 1), key=lambda i: ranks.get(pieces[i] + pieces[i + 1], SIZE))
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


@cache
def qwen_vocabulary(data_folder):
    """Tokens, their GGUF types, and merges."""
    lines = (data_folder / "qwen.tiktoken").read_text().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    alphabet = gguf.vocab.bytes_to_unicode()

    def spell(piece):
        return "".join(alphabet[byte] for byte in piece)

    merges = [" ".join(map(spell, _last_merge(token, ranks))) for token in ranks if len(token) > 1]
    tokens = [*map(spell, ranks), *ADDED]
    types = [1] * len(ranks) + [3 if token.startswith("<|") else 4 for token in ADDED] + [5] * (SIZE - len(tokens))
    return tokens + [f"[PAD{index}]" for index in range(len(tokens), SIZE)], types, merges


def llama_cpp_cases(data_folder, name):
    """Texts, and the ids that llama.cpp gives them."""
    texts = (data_folder / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = (data_folder / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    return texts, [[int(id_) for id_ in line.split()] for line in lines]

"""How tokenizers split text into words before BPE. A GGUF file only names its rule, in `tokenizer.ggml.pre`."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces of the one before
    then_gpt2: bool = False  # GPT-2's own pattern follows
    nfc: bool = False  # the text is normalised first. GGUF has no key for that, and llama.cpp leaves it out
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would give

    def splitter(self) -> pre_tokenizers.PreTokenizer:
        splits = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns)
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.then_gpt2)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _as_gpt4(letter: str, number: str) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_BEFORE_A_WORD}{letter}+|{number}| ?[^\s{letter.strip('[]')}\p{{N}}]+[\r\n]*|{_SPACES}",)


_GPT_4O = (
    rf"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    # The letters that have a case, but for some scripts and for mathematics.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10C7-\u10FF\u1C80-\u1C8F\u2D00-\u2D2D\uA790-\uA7FA\uAB30-\uAB68"
    r"\x{10570}-\x{105BC}\x{10D40}-\x{10D8F}\x{16E40}-\x{16EDF}\x{1D400}-\x{1DFFF}]]+",
    r"\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+",
    r"\s+$",
    r"[\u0800-\u9FA5\uAC00-\uD7FF]+",
    r"\p{N}",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\u4E00-\u9FA5\u3040-\u30FF]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
SPLITTING = {
    "qwen2": Splitting(_as_gpt4(r"\p{L}", r"\p{N}"), nfc=True),
    "qwen35": Splitting(_as_gpt4(r"[\p{L}\p{M}]", r"\p{N}"), nfc=True),
    "refact": Splitting((r"\p{N}",), then_gpt2=True),
    "gpt-2": Splitting((), then_gpt2=True),
    "olmo": Splitting((), then_gpt2=True, nfc=True),
    "gpt-4o": Splitting((_GPT_4O,), whole_words=True),
    "glm4": Splitting(_as_gpt4(r"\p{L}", r"\p{N}{1,3}"), whole_words=True),
    "deepseek-llm": Splitting(_DEEPSEEK_V2),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
}

# Some of every kind of character that these rules tell apart, each beside each other, and runs of them.
_SAMPLES = (
    *"aZ7 \t\r\n.'/_$+\u00e9\u01c5\u02b0\u0301\u0561\u0e01\u0e34\u00b2\u3042\u4e2d\uac00\uff01\u3002\u00a0\U0001f600",
    *("word", "WORD", "CamelCase", "1234567", "   ", "\n\n", "...", "'s", "'T", "'re", "'ve", "'m", "'LL", "'d"),
)
_PROBE = "".join(first + second for first in _SAMPLES for second in _SAMPLES)


def names_of(splitter: pre_tokenizers.PreTokenizer) -> list[str]:
    """Names the rules that split text as this splitter does. A rule has many spellings, so results are compared."""
    words = splitter.pre_tokenize_str(_PROBE)
    return [name for name, rule in SPLITTING.items() if rule.splitter().pre_tokenize_str(_PROBE) == words]

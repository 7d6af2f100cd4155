"""The original tokenizers' rules for splitting text into words, by `tokenizer.ggml.pre`."""

from typing import Any, NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the words of the last
    nfc: bool = False
    ignore_merges: bool = False  # a word that is a token is not built up by merges
    add_bos: bool = False  # where the file does not say

    def steps(self) -> dict[str, Any]:
        """As tokenizer.json has them."""
        splits = [
            {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False}
            for p in self.patterns
        ]
        return {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]}


BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"  # and much else, as DeepSeek has it


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "", but: str = "", after_signs: str = r"\r\n/") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


_CL100K, _O200K = _by_letters(_DIGITS), _by_case(_DIGITS, f"{_ENDING}?")
_KIMI = r"\p{Han}+|" + _by_case(_DIGITS, f"{_ENDING}?", r"&&[^\p{Han}]", r"\r\n")
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The letters that have a case, but for those that its authors' list lacks.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}"
    r"\x{2d00}-\x{2d2d}\x{a790}-\x{a7fa}\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}"
    r"\x{16e40}-\x{1dfff}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    _DIGIT,
)
_NAMED = {
    "gpt-2 phi-2 granite-docling": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2": PreTokenizer((_CL100K,), ignore_merges=True, add_bos=True),
    "dbrx smaug-bpe": PreTokenizer((_CL100K,)),
    "glm4 chatglm-bpe": PreTokenizer((_CL100K,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_by_letters(_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((_by_letters(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o": PreTokenizer((_O200K,), ignore_merges=True),
    "minimax-m2": PreTokenizer((_O200K,), nfc=True),
    "kimi-k2": PreTokenizer((_KIMI,), ignore_merges=True),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
}
PRE_TOKENIZERS = {name: rules for names, rules in _NAMED.items() for name in names.split()}

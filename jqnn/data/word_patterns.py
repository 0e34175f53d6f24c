"""The patterns by which published byte-level tokenizers cut a text into words."""

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+|"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
_SIGNS, _SPACES = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2 = _WORDS + r"\p{N}" + _SIGNS + r"[\r\n]*" + _SPACES
LLAMA3 = _WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _SPACES
TEKKEN = _CASED_WORDS + r"\p{N}" + _SIGNS + r"[\r\n/]*" + _SPACES

"""Which instructions this CPU has, and which of them a compiler's code needs.

Names are those of /proc/cpuinfo, without underscores.
"""

import platform
import re

from jaxinfer.platform import host

# x86's extensions that compilers use unasked, and that Linux lists.
_LISTED = re.compile(
    r"s?sse\d\w*|pni|avx(2|512\w+|vnni)?|amx(tile|int8|bf16)|fma4?|f16c|bmi[12]|abm|popcnt|movbe"
    r"|adx|gfni|v?aes|v?pclmulqdq|shani|xop|tbm"
)
# Newer ones, which it does not list. Only a CPU of the same model is known to have them.
_UNLISTED = re.compile(r"(avx|amx|apx)\w+|cmpccxadd|movrs")
_MACRO_NAMES = {
    "sse3": "pni",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "pclmul": "pclmulqdq",
    "sha": "shani",
}


def available() -> set[str]:
    """With the CPU's model, if the system tells it."""
    fields = _first_cpu()
    flags = fields.get("flags", fields.get("Features", "")).replace("_", "").split()
    if "flags" in fields:
        flags = list(filter(_LISTED.fullmatch, flags))
    return {*flags, *([_model(fields)] if flags else [])}


def needed(macros: str) -> set[str]:
    """By code for this machine, from a compiler that predefines these macros."""
    fields = _first_cpu()
    if "#define __x86_64__ " not in macros:  # where compilers read the same list
        return available() - {_model(fields)} or {"unknown"}
    defined = re.findall(r"#define __([A-Z0-9_]+)__ 1\b", macros)
    names = {name.replace("_", "").lower() for name in defined} - {"sse2math"}
    names = {_MACRO_NAMES.get(name, name) for name in names}
    listed = set(filter(_LISTED.fullmatch, names))
    return listed | {_model(fields) for name in names - listed if _UNLISTED.fullmatch(name)}


def _model(fields: dict[str, str]) -> str:
    keys = "vendor_id", "cpu family", "model", "CPU implementer", "CPU part"
    parts = [platform.machine(), *filter(None, map(fields.get, keys))]
    return re.sub(r"[^\w-]", "", "-".join(["model", *parts]))


def _first_cpu() -> dict[str, str]:
    try:
        text = (host.PROC / "cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}

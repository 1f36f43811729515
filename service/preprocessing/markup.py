"""Undo what collection adds to text: escapes, entities, mojibake, tags, URLs and mentions.

This is the first stage of the `unicode` tokenizer, so its behaviour never changes.
"""

import html
import re
from collections.abc import Callable

import numpy as np

from service.runtime.arrays import Array

Stage = tuple[re.Pattern[str], Callable[[re.Match[str]], str]]  # a pattern and its replacement

# The bytes of UTF-8 as they appear when misread on Windows, or by Excel for Mac.
_CODECS = "cp1252", "mac_roman"
_C1 = "\x80-\x9f"  # control characters; even one alone is cp1252 that was misread as Latin-1
_LEAD = "".join(bytes(range(0xC2, 0xF5)).decode(name) for name in _CODECS) + _C1
_TAIL = "".join(bytes(range(0x80, 0xF5)).decode(name, "ignore") for name in _CODECS) + _C1
_MOJIBAKE = re.compile(f"[{_LEAD}](?:(?=[{_TAIL}])|(?<=[{_C1}]))")
_MARKUP = re.compile(r"[\\&</@#](?!\s)(?<!\d/)")  # in any other match, but not "R & D" or "4/5"
_INLINE_TAG = re.compile(r"(?i)</?(?:[abisu]|em|strong|span|font|mark|wbr)\b")


def _decode_escape(match: re.Match[str]) -> str:
    decoded = re.sub(r"\\+", r"\\", match[0]).encode().decode("unicode_escape")
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins a pair


def _fix_mojibake(match: re.Match[str]) -> str:
    import ftfy  # on first use, as it takes 9 MB and few texts need it

    # With `decode_inconsistent_utf8`, "ÂÂÂ…" takes quadratic time.
    config = ftfy.TextFixerConfig(decode_inconsistent_utf8=False)
    previous_letter = match[1] or ""  # context for ftfy's heuristic
    return ftfy.fix_encoding(previous_letter + match[0], config)[len(previous_letter) :]


# In order: an escape can spell an entity, and both can spell mojibake or a tag. No pattern scans
# past the next position where it could start, so the time is linear. Each starts with a literal or
# a class, which `re` searches for several times faster.
_SUBSTITUTIONS: dict[str, Callable[[re.Match[str]], str]] = {
    r"\\(?<!\\\\)\\*+(?=['\"/])": lambda _: "",
    r"\\(?<!\\\\)\\*+(?:u[dD][89abAB][0-9a-fA-F]{2}\\+)?"
    r"(?:[nrt]|(?:x|(?:u|U000[01])[0-9a-fA-F]{2})[0-9a-fA-F]{2})": _decode_escape,
    r"&(?:amp;)*(#[0-9]{1,7};?|#?\w{2,8};)": lambda match: html.unescape(f"&{match[1]}"),
    rf"{_MOJIBAKE.pattern}(?:(?<=([A-Za-z]).))?[{_TAIL}\ufffd]*[A-Za-z]?": _fix_mojibake,
    r"(?i)<(?:[!?][^<>]*+|(?:script|style)\b[^<]*+</\w+"
    r"|/?[a-z][\w:-]*+(?:\s[^<>=]*+=[^<>]*+|\s*+/?))>": (  # but not "a<b and c>d"
        lambda match: "" if _INLINE_TAG.match(match[0]) else " "
    ),
    r"(?a)(?:https?://|Https?://|www\.(?<!\w....)|t\.co/|bit\.ly/|pic\.twitter\.com/|youtu\.be/)"
    r"[!#-;=?-~]*[\w/=]": lambda _: " ",
    r"(?a)RT @\w+:|@(?<![\w@]@)[A-Za-z_]\w*:?": lambda _: " ",
    r"#[A-Z]*[a-z]+[A-Z][A-Za-z]*": lambda match: re.sub("(?<=[a-z])(?=[A-Z])", " ", match[0]),
}
MARKUP_STAGES = [(re.compile(pattern), replace) for pattern, replace in _SUBSTITUTIONS.items()]


def count_markup(text: str) -> int:
    """Return an upper bound on the number of spans that `clean_text` rewrites."""
    mojibake_count = 0 if text.isascii() else len(_MOJIBAKE.findall(text))
    return len(_MARKUP.findall(text)) + text.count("www.") + mojibake_count


def clean_text(text: str) -> str:
    """Return `text` as its author wrote it, less URLs and mentions, and with hashtags split."""
    for pattern, replace in MARKUP_STAGES if count_markup(text) else ():
        text = pattern.sub(replace, text)
    return text


def align_text(text: str, stages: list[Stage]) -> tuple[str, Array]:
    """Apply `stages`. Return the result, and the span in `text` of each of its characters."""
    spans = np.arange(len(text))[:, None] + (0, 1)
    for pattern, replace in stages:
        if not pattern.search(text):
            continue
        lengths = np.ones(len(text), int)  # of what each character becomes
        for match in pattern.finditer(text):
            if (replacement := replace(match)) != match[0]:
                start, end = match.span()
                spans[start, 1] = spans[end - 1, 1]
                lengths[start:end] = [len(replacement)] + [0] * (end - start - 1)
        text = pattern.sub(replace, text)
        spans = spans.repeat(lengths, 0)
    return text, spans

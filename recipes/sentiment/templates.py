"""Generate examples from templates: stock review phrases, star ratings, and emoji.

A language model wrote the templates in patterns/ and sorted them by polarity, so the examples are
model-labelled. `{a/b}` expands to one alternative, and `<name>` to one from that line of slots.txt.
"""

import re
import unicodedata
from pathlib import Path
from random import Random

from recipes.sentiment.datasets import Example, make_example

TEMPLATE_DIRECTORY = Path(__file__).with_name("patterns")
LABEL_BY_SIGN = {-1: "negative", 1: "positive"}
OPENER_TEMPLATE = "{Honestly,/Overall,/Also,/And/I think/I must say/Well,/Plus}"
NUMBER_WORDS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
ADJECTIVE_TEMPLATES = {
    1: "{<good>/<good>/<tasty>/<handy>/super/top/excellent/perfect/ideal/impeccable/cool}",
    -1: "{<bad>/<bad>/<nasty>/<shoddy>/terrible/horrible}",
}
RATING_PREFIX_TEMPLATES = (
    "{I give/I'd give/I would give/Giving/I gave/I rate/We give/I can only give/I have to give} "
    "{it/this/them/this <place>/this <thing>/this <film>/the <food>/the <place>} {//a}",
    "{It/This <place>/This <thing>/This <film>} {gets/deserves/is/earns/is worth} {//a}",
    "{Rating:/My rating is/Overall/Score:/Verdict:/A solid/Definitely/<food>/<trait>:}",
    "",
)
EMOJI = [
    symbol
    for symbol in map(chr, (*range(0x2600, 0x27C0), 0x2B50, *range(0x1F300, 0x1FB00)))
    if unicodedata.category(symbol) in ("So", "Sk")
]
# The two private-use characters stand for emoji outside the vocabulary.
COMMON_NEUTRAL_EMOJI = "🏻🏼🏽🏾🏿😂🤣😅🤔😐🙏🤷\ue000\ue001"


def _read_lines(name: str) -> list[str]:
    return (TEMPLATE_DIRECTORY / f"{name}.txt").read_text(encoding="utf-8").splitlines()


class TemplateGenerator:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._slots = dict(line.split(": ") for line in _read_lines("slots"))
        polar_emoji = dict(line.split(": ", 1) for line in _read_lines("faces"))
        self._emoji = {sign: polar_emoji[label].split() for sign, label in LABEL_BY_SIGN.items()}
        self._emoji[0] = [symbol for symbol in EMOJI if symbol not in "".join(polar_emoji.values())]
        self._emoji[0] += COMMON_NEUTRAL_EMOJI * 20
        self._templates = {sign: _read_lines(label) for sign, label in LABEL_BY_SIGN.items()}
        self._templates[0] = _read_lines("neutral")
        self._hard_templates = {
            sign: _read_lines(f"{label}-hard") for sign, label in LABEL_BY_SIGN.items()
        }

    def _expand_template(self, template: str) -> str:
        choose = self._rng.choice
        text = re.sub(r"\{(.*?)\}", lambda match: choose(match[1].split("/")), template)
        text = re.sub(r"<(\w+)>", lambda match: choose(self._slots[match[1]].split("/")), text)
        return " ".join(text.split())

    def _sample_clause(self, templates: list[str]) -> str:
        # Templates with more alternatives and slots yield more distinct texts: sample them more.
        weights = [8 + template.count("/") + 6 * template.count("<") for template in templates]
        return self._expand_template(self._rng.choices(templates, weights)[0]).rstrip(".")

    def _make_punctuated_example(self, text: str, sign: int) -> Example:
        punctuation = self._rng.choice((".", ".", ".", ".", "", "!", "!!", "..."))
        return make_example(text + punctuation, sign)

    def generate_sentence(self, sign: int) -> Example:
        """Return one or two clauses. The last sets the label, even after a contrasting first."""
        rng = self._rng
        templates = self._templates
        variant = rng.random()
        prefix = ""
        if variant < 0.15:
            prefix = self._sample_clause(templates[sign]) + rng.choice((" and", ",", ".", " -"))
        elif variant < 0.22:
            prefix = self._sample_clause(templates[-sign])
            prefix += rng.choice((" but", ", but", ", however"))
        elif variant < 0.37:
            prefix = self._sample_clause(templates[0]) + rng.choice((" and", ", and", "."))
        elif variant < 0.47:
            prefix = self._expand_template(OPENER_TEMPLATE)
        text = f"{prefix} {self._sample_clause(templates[sign])}".strip()
        return self._make_punctuated_example(text, sign)

    def generate_hard_sentence(self, sign: int) -> Example:
        """Return a sentence whose words oppose `sign`: a distant negation, past tense or wish."""
        return self._make_punctuated_example(self._sample_clause(self._hard_templates[sign]), sign)

    def generate_short_phrase(self, sign: int) -> Example:
        """Return one or two words. These keep their polarity even if also French or Spanish."""
        topic = self._expand_template("{///service/hotel/<place>/<film>/<food>/<thing>}")
        adjective = self._expand_template(ADJECTIVE_TEMPLATES[sign])
        return self._make_punctuated_example(f"{adjective} {topic}".strip(), sign)

    def generate_rating(self) -> Example:
        rng = self._rng
        max_score = rng.choice((5, 5, 10))
        score = rng.choice([*range(max_score + 1), 1, max_score])
        score_text = rng.choice((str(score), NUMBER_WORDS[score]))
        max_text = rng.choice((str(max_score), NUMBER_WORDS[max_score]))
        ratio_text = f"{score_text} out of {max_text}"
        phrases = [f"{score}/{max_score}", ratio_text, f"{ratio_text} stars"]
        if max_score == 5:
            stars = f"{score_text} {'star' if score == 1 else 'stars'}"
            phrases += [stars, stars, stars, f"{score_text}-star rating", f"{score}/5 stars"]
            phrases += ["⭐" * 5, "★" * 5] if score == 5 else ["★" * score + "☆" * (5 - score)]
        prefix = self._expand_template(rng.choice(RATING_PREFIX_TEMPLATES))
        sign = 1 if score / max_score > 0.65 else -1 if score / max_score < 0.45 else 0
        return self._make_punctuated_example(f"{prefix} {rng.choice(phrases)}".strip(), sign)

    def add_emoji(self, example: Example) -> Example:
        """Add emoji that are neutral or agree with `example`. Polar ones relabel a neutral text."""
        rng = self._rng
        text_sign = round(example.polarity)
        emoji_sign = rng.choice((0, text_sign, text_sign) if text_sign else (0, -1, 1))
        emoji = rng.choice(self._emoji[emoji_sign]) * rng.choice((1, 1, 1, 2, 3))
        if rng.random() < 0.2:
            emoji += " " + rng.choice(self._emoji[rng.choice((0, emoji_sign))])
        text = example.text.rstrip(rng.choice((".", "")))
        text = f"{emoji} {text}" if rng.random() < 0.12 else f"{text} {emoji}"
        return make_example(text, emoji_sign) if emoji_sign else example._replace(text=text)

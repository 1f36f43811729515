"""Choose a model's tokens and initial vectors: from a teacher, a vector file, or the data alone."""

import gzip
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from service.datasets.records import SkippedItems
from service.errors import InvalidError
from service.preprocessing.tokenizer import (
    PAD,
    PIECE_PREFIX,
    UNKNOWN,
    UNSPACED_TEXT,
    split_unicode_words,
)
from service.terminal import print_status
from service.training.text.corpus import make_duplicate_key
from service.training.text.teacher import Teacher

# The vocabulary is stored as plain text, and a word in fewer texts may be a name or an identifier.
MIN_TEXTS_PER_WORD = 2
MIN_TEXTS_PER_NUMBER = 5  # for a word with a digit: several messages can quote one order number
MAX_WORDS = 50_000  # also the rank in a vector file beyond which only words of the data are kept
RANDOM_SCALE = 0.1
PRETRAINED_SCALE = 0.4  # the standard deviation of GloVe's vectors
MAX_TEACHER_TOKENS = 27_000  # with 160-dimensional embeddings, a stored model takes about 5 MB
MAX_ADDED_WORDS = 5_000  # words of the data that the teacher splits and the student does not
CLITICS = "n't", "'s", "'re", "'ve", "'ll", "'d", "'m"  # tokens of the student's tokenizer only


def select_shared_words(texts: Iterable[str]) -> list[str]:
    """Return the words that may be stored, most frequent first, in an order that spells no text."""
    distinct_texts = {make_duplicate_key(text): text for text in texts}.values()
    counts = Counter(word for text in distinct_texts for word in set(split_unicode_words(text)))
    return [
        word
        for word, count in sorted(counts.items(), key=lambda entry: (-entry[1], entry[0]))
        if len(word) == 1
        or count >= (MIN_TEXTS_PER_NUMBER if any(map(str.isdigit, word)) else MIN_TEXTS_PER_WORD)
    ][:MAX_WORDS]


def build_random_vocabulary(texts: list[str], size: int) -> tuple[list[str], Tensor]:
    """Return the shared words, and letters and pairs of them, which spell the other words."""
    words = {word for text in texts for word in split_unicode_words(text) if not word.isdigit()}
    pieces = {word[i : i + length] for word in words for length in (1, 2) for i in range(len(word))}
    spaced = sorted(piece for piece in pieces if not UNSPACED_TEXT.match(piece))
    spaced += [PIECE_PREFIX + piece for piece in spaced]
    tokens = [*dict.fromkeys([PAD, UNKNOWN, *select_shared_words(texts), *spaced])]
    return tokens, functional.pad(torch.randn(len(tokens) - 1, size) * RANDOM_SCALE, (0, 0, 1, 0))


def read_vocabulary(path: Path, texts: list[str]) -> tuple[list[str], Tensor]:
    """Read GloVe or word2vec text, gzipped or not: on each line, a word and its vector."""
    words = dict.fromkeys(select_shared_words(texts))
    vectors = {}
    skipped = SkippedItems()
    size = 0
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                fields = line.split()
                if not fields or (not size and len(fields) == 2 and fields[0].isdigit()):
                    continue  # word2vec's header: the word count and the dimension
                size = size or len(fields) - 1
                tokens = split_unicode_words(fields[0].removeprefix(PIECE_PREFIX))
                if len(tokens) != 1 or len(fields) > size + 1:
                    continue  # a phrase, which no token can match
                token = PIECE_PREFIX * fields[0].startswith(PIECE_PREFIX) + tokens[0]
                if token in vectors or (number > MAX_WORDS and token not in words):
                    continue
                try:
                    vectors[token] = np.asarray_chkfinite(fields[1:], np.float32).reshape(size)
                except ValueError:
                    skipped.add(f"{path}, line {number}", f"expected {size} finite numbers")
    except (UnicodeError, gzip.BadGzipFile, EOFError) as error:
        detail = f"{path} is not GloVe or word2vec text in UTF-8 (binary word2vec is not read)."
        raise InvalidError("bad_data", detail) from error
    skipped.check_and_report(len(vectors))
    missing = [word for word in words if word not in vectors]
    print_status(f"The vectors cover {len(words) - len(missing):,} of {len(words):,} words.")
    if any(token.startswith(PIECE_PREFIX) for token in vectors):
        missing = []  # the tokenizer splits these words into pieces
    pretrained = torch.from_numpy(np.stack(list(vectors.values())))
    pretrained *= PRETRAINED_SCALE / pretrained.std()
    random = torch.randn(len(missing) + 2, pretrained.shape[1]) * RANDOM_SCALE
    random[0] = 0
    return [PAD, UNKNOWN, *missing, *vectors], torch.cat([random, pretrained])


@cache
def _get_script(character: str) -> str:
    """Return, for example, "LATIN" or "CJK", and "" unless `character` is a letter."""
    return unicodedata.name(character, "").partition(" ")[0] if character.isalpha() else ""


def _convert_token(text: str) -> str:
    """Return the student's token for the `text` that a teacher's token appends, or else ""."""
    first, *rest = split_unicode_words(f"a{text}")
    if first != "a":
        return PIECE_PREFIX + first[1:] if first[0] == "a" and not rest else ""
    token = "".join(rest)
    return token if len(rest) == 1 or UNSPACED_TEXT.fullmatch(token) else ""


def build_vocabulary(teacher: Teacher, texts: list[str]) -> tuple[list[str], Tensor]:
    """Return tokens for the language of `texts`, most frequent first, and their embeddings."""
    tokenizer = teacher.tokenizer
    embeddings = teacher.embeddings - teacher.embeddings.mean(0)
    # An input embedding encodes its token's language, so rank by likeness to the tokens in use.
    used_ids = sorted({token_id for ids in teacher.tokenize_texts(texts) for token_id in ids})
    scores = embeddings @ functional.normalize(embeddings[used_ids]).sum(0) / embeddings.norm(dim=1)
    scores[used_ids] = torch.inf
    scripts = {"", *map(_get_script, set("".join(texts)))}
    special_ids = set(tokenizer.all_special_ids)
    anchor = tokenizer.tokenize("a")[-1]
    token_ids: dict[str, int] = {}
    for token_id in scores.argsort(descending=True, stable=True).tolist():
        # Tokenizers mark pieces differently, but all put a space before a word.
        pair = [anchor, tokenizer.convert_ids_to_tokens(token_id)]
        text = tokenizer.convert_tokens_to_string(pair).lstrip()[1:]
        is_usable = token_id not in special_ids and sum(map(str.isdigit, text)) <= 2
        if is_usable and set(map(_get_script, text)) <= scripts and (token := _convert_token(text)):
            token_ids[token] = min(token_id, token_ids.get(token, token_id))
        if len(token_ids) == MAX_TEACHER_TOKENS:
            break
    tokens = sorted(token_ids, key=token_ids.__getitem__)  # ids are assigned by frequency
    shared_words = dict.fromkeys([*CLITICS, *select_shared_words(texts)])
    added = [word for word in shared_words if word not in token_ids][:MAX_ADDED_WORDS]
    added_pieces = (tokenizer.encode(word, add_special_tokens=False) for word in added)
    added_vectors = [embeddings[ids].sum(0) / max(1, len(ids)) ** 0.5 for ids in added_pieces]
    vectors = torch.vstack([embeddings[sorted(token_ids.values())], *added_vectors])
    return [PAD, UNKNOWN, *tokens, *added], functional.pad(vectors - vectors.mean(0), (0, 0, 2, 0))

"""The pretrained sentence encoder that is distilled into a TextCNN. Serving never loads it."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers
from torch import Tensor
from transformers.utils import cached_file

from service.errors import InvalidError
from service.preprocessing.markup import clean_text
from service.preprocessing.tokenizer import split_unicode_words
from service.terminal import print_status
from service.training.loop import create_progress_bar

# As accurate on intents as encoders of half its speed, so it labels twice the synthetic texts.
ENGLISH_TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_TEACHER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PINNED_REVISIONS = {
    ENGLISH_TEACHER: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL_TEACHER: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}
NO_TEACHER = "none"
HUB_TIMEOUT = 10  # seconds
MIN_ENGLISH_FRACTION = 0.65  # of letters in single-token words; foreign words split into pieces
MAX_TOKENS = 128  # longer texts are truncated
BATCH_TOKENS = 768  # a batch this small fits in the CPU cache
POOLING_FILE = "1_Pooling/config.json"  # written by sentence-transformers
POOLING_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {  # of (batch, tokens, size)
    "mean": lambda states: states.mean(1),
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.amax(1),
    "lasttoken": lambda states: states[:, -1],
}


def _load_cached(load: Callable[..., Any], name: str, filename: str = "config.json") -> Any:
    """Call `load` on a local directory or the cache, and after a cache miss on the hub."""
    revision = PINNED_REVISIONS.get(name)
    try:
        return load(name, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        if Path(name).exists() or Path(name).is_absolute():
            raise
        # Fail fast if the hub is unreachable: `from_pretrained` retries for almost a minute.
        url = hub.hf_hub_url(name, filename, revision=revision)
        hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT)
        print_status(f"Downloading missing files of {name}.")
        return load(name, revision=revision)


def _load_tokenizer(name: str, **options: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    # After an interrupted download, `transformers` builds an empty one from config.json alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OSError("its tokenizer files are missing")
    return tokenizer


def _load_pooling_mode(name: str) -> str:
    try:
        path = _load_cached(partial(cached_file, filename=POOLING_FILE), name, POOLING_FILE)
    except Exception:  # a plain encoder has no such file; each HTTP client has its own types
        return "mean"
    config = json.loads(Path(path).read_bytes())
    # Older releases write flags, such as "pooling_mode_cls_token": true.
    flags = [key.split("_")[2] for key in config if "_mode_" in key and config[key]]
    mode = str(config.get("pooling_mode") or "+".join(flags))
    if mode not in POOLING_FUNCTIONS:
        raise ValueError(f"its pooling is {mode!r}; expected one of {list(POOLING_FUNCTIONS)}")
    return mode


class Teacher:
    """Any encoder that `transformers` loads without remote code."""

    def __init__(self, name: str, tokenizer: Any, device: str) -> None:
        load = partial(transformers.AutoModel.from_pretrained, trust_remote_code=False)
        self.tokenizer = tokenizer
        self._model = _load_cached(load, name).to(device, torch.float32).eval()
        self._apply_pooling = POOLING_FUNCTIONS[_load_pooling_mode(name)]
        self._encode_batch(tokenizer(["a"])["input_ids"])  # raises unless it is a text encoder
        self.embeddings = self._model.get_input_embeddings().weight.detach().cpu()[: len(tokenizer)]
        # The cache names a snapshot's directory after its commit.
        directory = Path(_load_cached(partial(cached_file, filename="config.json"), name)).parent
        self.name = directory.resolve().name if Path(name).is_dir() else name
        self.revision = None if Path(name).is_dir() else directory.name

    @torch.no_grad()
    def _encode_batch(self, ids: list[list[int]]) -> Tensor:
        states = self._model(torch.tensor(ids, device=self._model.device)).last_hidden_state
        return torch.nn.functional.normalize(self._apply_pooling(states)).cpu()

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        limit = min(MAX_TOKENS, getattr(self._model.config, "max_position_embeddings", MAX_TOKENS))
        encoded = self.tokenizer([*map(clean_text, texts)], truncation=True, max_length=limit)
        return list(encoded["input_ids"])

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return unit vectors. Each batch holds sequences of one length, so none is padded."""
        ids = self.tokenize_texts(texts)
        lengths = torch.tensor([len(sequence) for sequence in ids])
        batches = [
            rows.tolist()
            for length in lengths[lengths > 0].unique().tolist()
            for rows in torch.where(lengths == length)[0].split(BATCH_TOKENS // length)
        ]
        vectors = torch.zeros(len(ids), self._model.config.hidden_size)
        # With one batch per thread, no thread waits for another that a busy process has preempted.
        thread_count = torch.get_num_threads()
        with (
            create_progress_bar(f"Encoding {len(ids):,} texts", len(ids), "text") as progress,
            ThreadPoolExecutor(thread_count, "teacher", torch.set_num_threads, (1,)) as pool,
        ):
            results = pool.map(self._encode_batch, ([ids[row] for row in rows] for rows in batches))
            for rows, result in zip(batches, results, strict=True):
                vectors[rows] = result
                progress.update(len(rows))
        torch.set_num_threads(thread_count)
        return vectors


def _is_english(tokenizer: Any, texts: Sequence[str]) -> bool:
    counts = Counter(word for text in texts for word in split_unicode_words(text))
    vocabulary = tokenizer.get_vocab()
    # In UTF-8, a Chinese character counts as three letters.
    letters = {w: len(w.encode()) * count for w, count in counts.items() if w[0].isalpha()}
    known_count = sum(letters[word] for word in letters if word.isascii() and word in vocabulary)
    return known_count >= MIN_ENGLISH_FRACTION * sum(letters.values())


def load_teacher(name: str | None, texts: Sequence[str], device: str) -> Teacher | None:
    """Load the teacher `name`, or raise. Without `name`, try the default for the language."""
    if name == NO_TEACHER:
        return None
    source = name or ENGLISH_TEACHER
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        tokenizer = _load_cached(_load_tokenizer, source)
        if not name and not _is_english(tokenizer, texts):
            print_status("The text is not English, so the teacher is a multilingual one.")
            source = MULTILINGUAL_TEACHER
            tokenizer = _load_cached(_load_tokenizer, source)
        teacher = Teacher(source, tokenizer, device)
    except Exception as error:  # the hub, its HTTP client and each model raise their own types
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        if name:
            detail = f"Cannot load the teacher {name}: {reason}."
            raise InvalidError("bad_teacher", detail) from error
        print_status(f"No teacher: cannot load {source} ({reason}).")
        return None
    print_status(f"Teacher: {source}.")
    return teacher

"""Distillation targets for a TextCNN: initial embeddings, sentence vectors and labels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from service.preprocessing.tokenizer import split_unicode_words
from service.runtime.arrays import Array
from service.training.text.corpus import UNLABELLED, Corpus, Splicer
from service.training.text.teacher import MAX_TOKENS, Teacher
from service.training.text.vocabulary import build_vocabulary

MAX_REAL_TOKENS = 250_000  # the English teacher encodes about 3,000 tokens a second on one core
MIN_SPLICES = 2_500  # the initial embeddings are a regression on 384 or more inputs
SPLICES_PER_TEXT = 15
MAX_EXAMPLES_FOR_SYNTHESIS = 3_000
MAX_FEW_SHOT_EXAMPLES = 50  # per class
MANY_SHOT_VECTOR_SCALE = 4  # gives the filters more weight relative to the mean embedding
# A multilingual teacher knows each word less well than an English one. So it labels more splices,
# and character n-grams are appended to its sentence vectors.
MIN_MULTILINGUAL_VOCABULARY = 100_000
MULTILINGUAL_SPLICE_FACTOR = 3
NGRAM_NORM = 1.7  # relative to the sentence vector
MAX_NGRAM_FEATURES = 512
INVERSE_L2_PENALTY = 30  # of the logistic regression
REGRESSION_STEPS = 30
RIDGE_PENALTY = 0.2  # of the embeddings' regression, relative to the inputs' mean variance
HALF_NORM_FREQUENCY = 0.05  # a word with this relative frequency starts at half the norm


def _compute_ngram_features(texts: list[str], real_count: int) -> Tensor:
    """Return the TF-IDF of character n-grams, in the span of the first `real_count` texts."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow; English does not need it
    from sklearn.utils.extmath import randomized_svd

    vectoriser = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True)
    texts = [" ".join(split_unicode_words(text)[:MAX_TOKENS]) for text in texts]
    real = vectoriser.fit_transform(texts[:real_count])
    basis = randomized_svd(real, min(real_count, MAX_NGRAM_FEATURES), random_state=0)[2]
    features = torch.from_numpy(vectoriser.transform(texts) @ basis.T).float()
    return (features - features.mean(0)) * NGRAM_NORM


def _fit_word_vectors(inputs: Tensor, token_ids: list[Array], targets: Tensor) -> Tensor:
    """Map `inputs` (tokens, size) linearly, so that each text's sum approximates its target.

    This is as accurate as running the teacher on every token, and takes a fraction of a second.
    """
    offsets = torch.tensor([0, *map(len, token_ids[:-1])]).cumsum(0)
    ids = torch.from_numpy(np.concatenate(token_ids))
    sums = functional.normalize(functional.embedding_bag(ids, inputs, offsets))
    gram = sums.T @ sums
    gram += torch.eye(len(gram)) * gram.diag().mean() * RIDGE_PENALTY
    vectors: Tensor = inputs @ torch.linalg.solve(gram, sums.T @ targets)
    return vectors / float(vectors.norm(dim=1).mean())


class Distillation:
    """Adds synthetic texts to a corpus, and holds the teacher's vectors for it."""

    def __init__(
        self,
        teacher: Teacher,
        corpus: Corpus,
        source_rows: Array,  # repeated by their class weight
        embedding_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._corpus = corpus
        rows = np.array([*dict.fromkeys(rng.permutation(source_rows))])  # rare classes come early
        labels = corpus.labels[rows][corpus.labels[rows] >= 0]
        # Many examples carry signal that the teacher's vectors lack: for instance that "who" or
        # "when" determines the class, though it says little about a sentence's topic.
        self.has_synthetic = len(labels) <= MAX_EXAMPLES_FOR_SYNTHESIS
        self.is_few_shot = len(labels) <= MAX_FEW_SHOT_EXAMPLES * len(np.unique(labels))
        is_multilingual = len(teacher.tokenizer) >= MIN_MULTILINGUAL_VOCABULARY
        self.tokens, inputs = build_vocabulary(teacher, [corpus.texts[row] for row in rows])
        token_ids = corpus.encode_texts(self.tokens)
        counts = np.bincount(np.concatenate([token_ids[row] for row in rows]), None, len(inputs))

        rows = rows[np.cumsum([len(token_ids[row][:MAX_TOKENS]) for row in rows]) < MAX_REAL_TOKENS]
        real_count = len(rows)
        if self.has_synthetic:
            count = max(MIN_SPLICES, SPLICES_PER_TEXT * real_count)
            count *= MULTILINGUAL_SPLICE_FACTOR if is_multilingual else 1
            splicer = Splicer(self.tokens, inputs, counts)
            rows = np.append(rows, splicer.add_splices(corpus, source_rows, count, rng))
            token_ids = corpus.encode_texts(self.tokens)
        self.encoded_rows = rows
        texts = [corpus.texts[row] for row in rows]
        vectors = teacher.encode_texts(texts)
        vectors = functional.normalize(vectors - vectors.mean(0))
        if is_multilingual and self.has_synthetic:
            vectors = torch.cat([vectors, _compute_ngram_features(texts, real_count)], 1)
        self._vectors = functional.pad(vectors, (0, 0, 1, 0))  # index 0: a text not encoded
        self._vector_indices = np.zeros(len(corpus.texts), int)
        self._vector_indices[rows] = np.arange(1, len(rows) + 1)

        if self.is_few_shot:
            inputs /= 1 + torch.tensor(counts / counts.sum())[:, None] / HALF_NORM_FREQUENCY
        word_vectors = _fit_word_vectors(inputs, [token_ids[row] for row in rows], vectors)
        # Reduce to `embedding_size` by PCA over both these texts and the general vocabulary.
        covariance = vectors.T.cov() + word_vectors.T.cov()
        components = torch.linalg.eigh(covariance.double()).eigenvectors.float().flip(1)
        # Negative padding truncates.
        self.components = functional.pad(components, (0, embedding_size - len(components)))
        scale = 1 if self.is_few_shot else MANY_SHOT_VECTOR_SCALE
        self.embeddings = word_vectors @ self.components * scale

    def get_vectors(self, rows: Array) -> Tensor:
        """Return the sentence vectors, with zeros for rows outside `encoded_rows`."""
        return self._vectors[self._vector_indices[rows]]

    def fit_regression(self, rows: Array, class_count: int) -> Tensor:
        """Return the weights of a logistic regression from sentence vectors to the labels."""
        rows = rows[(self._vector_indices[rows] > 0) & (self._corpus.labels[rows] != UNLABELLED)]
        vectors = self.get_vectors(rows)
        targets = self._corpus.make_soft_targets(rows, class_count)
        weights = torch.zeros(vectors.shape[1], class_count, requires_grad=True)
        optimiser = torch.optim.LBFGS(
            [weights], max_iter=REGRESSION_STEPS, line_search_fn="strong_wolfe"
        )

        def compute_loss() -> Tensor:
            optimiser.zero_grad()
            penalty = weights.square().sum() / (2 * INVERSE_L2_PENALTY * len(rows))
            loss = functional.cross_entropy(vectors @ weights, targets) + penalty
            loss.backward()
            return loss

        optimiser.step(compute_loss)
        return weights.detach()

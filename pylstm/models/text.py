"""Converts strings to token ids or token counts, as Keras's TextVectorization does."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pylstm.models.operations.base import Shape

# TensorFlow changes the case of, and splits at, ASCII characters only.
_LOWERCASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_STRIP_PUNCTUATION = str.maketrans("", "", string.punctuation)
_WORD_PATTERN = re.compile(r"\S+", re.ASCII)


@dataclass(frozen=True, eq=False)
class TextVectorizer:
    vocabulary: tuple[str, ...]  # by id, including the padding token "" in "int" mode, and the unknown token
    lowercase: bool
    strip_punctuation: bool
    split: str | None  # "whitespace", "character", or None for one token per string
    ngram_widths: tuple[int, ...]
    mode: str  # "int" gives a sequence of ids. "count" and "multi_hot" give one element per id.
    output_size: int | None  # None pads the ids to the longest sequence in the batch
    idf_weights: np.ndarray | None = None  # (output_size,), multiplies the counts

    @property
    def output_shape(self) -> Shape:
        return (self.output_size,)

    def encode_batch(self, texts: Sequence[str]) -> np.ndarray:
        unknown_id, ids_by_token = int(self.mode == "int"), self._ids_by_token
        rows = [[ids_by_token.get(token, unknown_id) for token in self._tokenize_text(text)] for text in texts]
        width = self.output_size or max(map(len, rows), default=0)
        batch = np.zeros((len(rows), width), np.int64)
        for target, ids in zip(batch, rows, strict=True):
            if self.mode == "int":
                target[: len(ids)] = ids[:width]
            else:
                np.add.at(target, ids, 1)
        if self.mode == "multi_hot":
            return np.minimum(batch, 1)
        return batch if self.idf_weights is None else batch * self.idf_weights

    @cached_property
    def _ids_by_token(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.vocabulary)}

    def _tokenize_text(self, text: str) -> list[str]:
        text = text.translate(_LOWERCASE) if self.lowercase else text
        text = text.translate(_STRIP_PUNCTUATION) if self.strip_punctuation else text
        tokens = _WORD_PATTERN.findall(text) if self.split == "whitespace" else list(text) if self.split else [text]
        return [
            " ".join(tokens[start : start + width])
            for width in self.ngram_widths
            for start in range(len(tokens) - width + 1)
        ]

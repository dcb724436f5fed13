"""The converter for TextVectorization, which becomes a part of the input that it reads."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pylstm.models.builder import Tensor
from pylstm.models.keras.layer_call import LayerCall
from pylstm.models.text import TextVectorizer

_UNKNOWN_TOKEN = "[UNK]"
_MAX_OUTPUT_SIZE = 1 << 24


def convert_text_vectorization(call: LayerCall) -> Tensor:
    x, specs = call.x, call.builder.input_specs
    if x.value >= len(specs) or specs[x.value].dtype != "string" or specs[x.value].shape not in ((), (1,)):
        call.fail("is called on a tensor other than a model input with one string per sample")
    if specs[x.value].vectorizer:
        call.fail(f"reads the input {x.producer!r}, as another TextVectorization does")
    specs[x.value] = spec = replace(specs[x.value], vectorizer=_parse_vectorizer(call))
    return Tensor(x.value, spec.value_shape, call.name)


def _parse_vectorizer(call: LayerCall) -> TextVectorizer:
    call.get_choice("encoding", "utf-8", "utf8", "UTF-8")
    call.get_choice("sparse", False)
    standardize = (
        call.get_choice("standardize", None, "lower_and_strip_punctuation", "lower", "strip_punctuation") or ""
    )
    mode = call.get_choice("output_mode", "int", "count", "multi_hot", "tf_idf")
    special_tokens = ["", _UNKNOWN_TOKEN] if mode == "int" else [_UNKNOWN_TOKEN]
    tokens = _read_vocabulary(call)
    has_special_tokens = tokens[: len(special_tokens)] == special_tokens
    vocabulary = tuple(tokens if has_special_tokens else special_tokens + tokens)
    if call.get_option("vocabulary_size", len(vocabulary)) != len(vocabulary):
        call.fail(f"has {len(vocabulary)} stored tokens, but vocabulary_size={call.get_option('vocabulary_size')!r}")
    max_tokens, is_padded = call.get_option("max_tokens"), call.get_option("pad_to_max_tokens")
    if mode == "int":
        output_size = call.get_option("output_sequence_length") and call.get_size("output_sequence_length")
    else:
        output_size = max(max_tokens, len(vocabulary)) if is_padded else len(vocabulary)
    if (output_size or 0) > _MAX_OUTPUT_SIZE:
        call.fail(f"has {output_size} outputs, more than {_MAX_OUTPUT_SIZE}")
    ngrams = call.get_option("ngrams", 1)
    return TextVectorizer(
        vocabulary,
        lowercase="lower" in standardize,
        strip_punctuation="punctuation" in standardize,
        split=call.get_choice("split", None, "whitespace", "character"),
        ngram_widths=call.get_sizes("ngrams", len(ngrams))
        if isinstance(ngrams, list)
        else tuple(range(1, call.get_size("ngrams", 1) + 1)),
        mode="count" if mode == "tf_idf" else mode,
        output_size=output_size or None,
        idf_weights=_read_idf_weights(call, has_special_tokens, output_size) if mode == "tf_idf" else None,
    )


def _read_vocabulary(call: LayerCall) -> list[str]:
    """The configuration has a vocabulary that was passed to the constructor, which may be the path of a file."""
    call.get_option("vocabulary")
    tokens = call.layer.config.get("vocabulary")
    tokens = call.get_option("vocabulary") if isinstance(tokens, dict) else tokens
    if not isinstance(tokens, list):
        tokens = call.layer.read_vocabulary and call.layer.read_vocabulary()
    if not tokens or not all(isinstance(token, str) for token in tokens):
        call.fail("has no vocabulary in its configuration or in a .keras archive")
    return tokens


def _read_idf_weights(call: LayerCall, has_special_tokens: bool, size: int) -> np.ndarray:
    """Keras gives the unknown token the mean weight, unless the weights include it."""
    if (configured := call.get_option("idf_weights")) is not None:
        weights = np.array(configured, np.float32)
        weights = weights if has_special_tokens else np.append(weights.mean(), weights)
    elif stored := [tensor for name, tensor in (call.layer.tensors or {}).items() if name.endswith("idf_weights")]:
        weights = np.array(stored[0].load(), np.float32)
    else:
        call.fail("has no stored idf_weights")
    return np.pad(weights, (0, size - len(weights)))

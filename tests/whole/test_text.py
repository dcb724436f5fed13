"""TextVectorization. Keras needs TensorFlow to run it, so tests/deep/keras_text.py has the comparison with Keras."""

import io
import json
import zipfile

import numpy as np
import pytest

import pylstm
from tests.whole.cases import assert_equal
from tests.whole.test_saved import SAVED, load_case


def load_vectorizer(asset=None, **options):
    """Load the saved model's TextVectorization alone, with other options. Its vocabulary is one, two, three, four."""
    with zipfile.ZipFile(SAVED / "text_vectorization/model.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    del config["config"]["layers"][2:]
    config["config"]["layers"][1]["config"] |= {"vocabulary_size": None} | options
    members |= {"assets/layers/text_vectorization/vocabulary.txt": asset} if asset else {}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, data)
    return pylstm.load_model(file.getvalue())


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, "One,\tTWO! fi-ve  four's", [2, 3, 1, 1, 0, 0]),
        ({"standardize": None, "output_sequence_length": 2}, "One two three", [1, 3]),
        ({"vocabulary": ["é", "a b"], "split": None, "output_sequence_length": None}, "A b", [3]),
        ({"vocabulary": ["é", "e", " "], "split": "character"}, "É éE\N{NO-BREAK SPACE}", [1, 4, 2, 3, 1, 0]),
        ({"vocabulary": ["a", "a b", "b c"], "ngrams": 2}, "a b c", [2, 1, 1, 3, 4, 0]),
        ({"vocabulary": None, "asset": "\n[UNK]\nb\r\na\nx\x85y"}, "a b c", [3, 2, 1, 0, 0, 0]),
        ({"output_mode": "count", "output_sequence_length": None}, "two x two y", [2, 0, 2, 0, 0]),
        ({"output_mode": "multi_hot", "output_sequence_length": None}, "two x two", [1, 0, 1, 0, 0]),
        (
            {"output_mode": "tf_idf", "output_sequence_length": None, "idf_weights": [1, 2, 3, 6]},
            "two x two",
            [3, 0, 4, 0, 0],
        ),
    ],
)
def test_vectorizer_options(options, text, expected):
    assert load_vectorizer(**options).predict([text]).tolist() == [expected]


def test_variable_output_length_is_padded_per_batch():
    model, texts = load_vectorizer(output_sequence_length=None), ["one", "two three", "four"]
    assert model.predict(texts).tolist() == [[2, 0], [3, 4], [5, 0]]
    assert [y.tolist() for y in model.predict(texts, batch_size=2)] == [[2, 0], [3, 4], [5]]


def test_equivalent_text_forms(batch_limit):
    model, expected = load_case("text_vectorization")
    texts = expected["x"][:, 0]
    for x in (texts, texts.tolist(), [[text] for text in texts], np.char.encode(texts), texts.astype(object)):
        assert_equal(model.predict(x), expected["y"])
    assert model.predict([]).shape == (0, 1)


@pytest.mark.parametrize(
    ("x", "message"),
    [("one", "list of strings"), (["one", None], r"x\[1\] must be a string"), (np.ones((2, 1)), "must be a string")],
)
def test_rejects_non_text_input(x, message):
    with pytest.raises(pylstm.InputError, match=message):
        load_case("text_vectorization")[0].predict(x)


@pytest.mark.parametrize("options", [{"standardize": "clean"}, {"vocabulary": "/etc/words.txt"}, {"ragged": True}])
def test_rejects_unsupported_vectorizer(options):
    with pytest.raises(pylstm.FormatError, match="text_vectorization"):
        load_vectorizer(**options)

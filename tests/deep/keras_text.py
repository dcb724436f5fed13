"""Seeded random models that start with a TextVectorization, with Keras's own predictions. This needs TensorFlow.

python -m tests.deep.keras_text keras|tf_keras DIRECTORY COUNT [FIRST_SEED]
"""

import sys

import numpy as np

from tests.deep.keras_chains import BATCH_SIZE, RandomSource, main, randomize_weights

FRAGMENTS = [*"a b A B é É ß 7 , ' - [UNK] \\ ~ “".split(), *[" "] * 8, "\t", "\N{NO-BREAK SPACE}"]


class TextGenerator(RandomSource):
    def __init__(self, keras, seed):
        super().__init__(keras, seed)
        self.has_variable_length, self.filenames = False, ("model.keras",)

    def draw_texts(self, count):
        return ["a " + "".join(self.rng.choice(FRAGMENTS, self.draw_size(0, 14))) + "b" for _ in range(count)]

    def build_model(self):
        L, mode = self.layers, self.choose("int", "int", "int", "count", "multi_hot", "tf_idf")
        options = {
            "standardize": self.choose("lower_and_strip_punctuation", "lower", "strip_punctuation", None),
            "split": self.choose("whitespace", "whitespace", "character"),
            "ngrams": self.choose(None, None, 2, (1, 3)),
            "output_mode": mode,
            "max_tokens": 20,
        }
        options |= (
            {"output_sequence_length": self.choose(None, 5)}
            if mode == "int"
            else {"pad_to_max_tokens": self.draw_flag()}
        )
        (vectorizer := L.TextVectorization(**options)).adapt(self.draw_texts(20))
        if self.draw_flag(0.3):
            tokens = list(map(str, vectorizer.get_vocabulary(include_special_tokens=False)))
            idf_weights = self.rng.random(len(tokens)).tolist() if mode == "tf_idf" else None
            vectorizer = L.TextVectorization(**options, vocabulary=tokens, idf_weights=idf_weights)
        head = [L.Embedding(20, 3, mask_zero=self.draw_flag()), L.LSTM(3)] if mode == "int" else [L.Dense(3)]
        model = self.keras.Sequential([self.keras.Input((1,), dtype="string"), vectorizer, *head])
        for layer in head:
            randomize_weights(layer, self.rng)
        return model

    def create_inputs(self):
        return [np.array(self.draw_texts(BATCH_SIZE))[:, None]]


if __name__ == "__main__":
    main(TextGenerator, *sys.argv[1:])

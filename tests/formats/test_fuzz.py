"""A quick, seeded run of the fuzzer's harness, under a cap on memory and time."""

import random
import resource
import warnings
from pathlib import Path

from tests import process
from tests.formats import fuzzing
from tests.formats.test_limits import cap_memory

ROUNDS = 12
EXTREMES = [b"\0", b"\xff", b"\x7f\xff\xff\xff", b"\xff" * 9 + b"\1", b"-1", b"null", b"[]", b"1e999"]


def mutate_bytes(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        position, source_position = rng.randrange(len(data)), rng.randrange(len(data))
        replacement = rng.choice(
            [
                bytes([data[position] ^ 1 << rng.randrange(8)]),
                rng.choice(EXTREMES),
                data[source_position : source_position + 9],
            ]
        )
        data[position : position + rng.choice([len(replacement), len(replacement), 1, 0])] = replacement
    return bytes(data)


def run_fuzzer(directory):
    targets, rng = fuzzing.list_targets(Path(directory)), random.Random(0)
    assert all(fuzzing.try_read(target, target.content) for target in targets)
    cap_memory()
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    warnings.simplefilter("error")
    return [fuzzing.try_read(target, mutate_bytes(target.content, rng)) for target in targets for _ in range(ROUNDS)]


@process.linux_only
@process.unsanitized
def test_every_outcome_is_a_model_or_a_format_error(tmp_path):
    outcomes = process.run_isolated(run_fuzzer, str(tmp_path))
    assert min(outcomes.count(True), outcomes.count(False)) > 100

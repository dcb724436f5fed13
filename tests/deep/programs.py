"""What the checks run inside a special build or an emulator, as `python -m tests.deep.programs NAME ARGUMENTS`."""

import sys
from concurrent.futures import ThreadPoolExecutor

from pylstm.engines import PRECISIONS
from pylstm.engines.cpu import get_supported_isas
from tests.gradients.test_cpu import check_random_gradients
from tests.native.test_argument_validation import run_fuzz_cases
from tests.native.test_strategies import check_random_strategies


def check_isas(*isas):
    """Exactly these instruction sets are supported."""
    print("Instruction sets:", *get_supported_isas())
    assert get_supported_isas() == list(isas)


def check_strategies(count):
    """Random models under random strategies, from one calling thread and then from four."""
    cases = [(PRECISIONS["cpu"][seed % 4], seed) for seed in range(int(count))]
    for callers in (1, 4):
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(lambda case: check_random_strategies(*case), cases[callers // 4 :: 2]))
    print(count, "random models gave bitwise identical results under random strategies.")


def check_gradients(count):
    """Random training passes under random strategies, from one calling thread."""
    for seed in range(int(count)):
        check_random_gradients(("float32", "float64")[seed % 2], seed)
    print(count, "random models gave correct gradients under random strategies.")


def fuzz_native_module():
    call_count, error_count = map(sum, zip(*run_fuzz_cases(), strict=True))
    print(f"{call_count} mutated calls: {error_count} raised an error, and none crashed.")


if __name__ == "__main__":
    programs = {
        "isas": check_isas,
        "strategies": check_strategies,
        "gradients": check_gradients,
        "fuzz": fuzz_native_module,
    }
    programs[sys.argv[1]](*sys.argv[2:])

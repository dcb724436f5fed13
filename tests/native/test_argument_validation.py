"""No call of the private native module accesses memory out of bounds.

Each fuzzer starts from a valid call and mutates one argument at a time, in every way that applies to its type. The call
must raise or succeed, and any object that it constructs must be safe to use. Arrays are adjacent to guard pages.
"""

import contextlib
import copy
import itertools
import pickle

import numpy as np
import pytest

from pylstm import _cpu
from pylstm.engines.base import DIFFERENTIABLE_FIELDS
from pylstm.engines.cpu import machine
from pylstm.engines.cpu.backward_strategy import BackwardStrategy
from pylstm.engines.cpu.panels import LazyPanels, get_column_order, pack_cell, pack_matrix
from pylstm.engines.cpu.strategy import ParallelStrategy
from tests import models
from tests.native.guard_pages import copy_with_guard_pages
from tests.native.test_residual import create_per_tensor_weights
from tests.process import run_isolated

EXTREMES = [-1, 0, 1, 257, 2**16 + 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
EXPECTED_ERRORS = (TypeError, ValueError, AttributeError, RuntimeError)  # the last is pybind11's, for a failed cast
STRATEGY = ParallelStrategy(
    thread_count=2,
    slice_count=2,
    schedule=0,
    max_sequences=2,
    max_chunk_rows=5,
    prefetch_threshold_bytes=0,
    serial_seconds=1.0,
)
DENSE = None, None, False, True  # lengths, offsets, time_major and output


def mutate_array(array):
    for axis in range(array.ndim):
        yield copy_with_guard_pages(np.delete(array, 0, axis))
        yield copy_with_guard_pages(np.insert(array, 0, 0, axis))
        yield copy_with_guard_pages(array.take([], axis))
    yield from (
        copy_with_guard_pages(array.astype(dtype)) for dtype in ("i1", "i2", "i4", "i8", "f2", "f4", "f8", ">f4")
    )
    yield from (
        copy_with_guard_pages(shaped) for shaped in (array.ravel(), array[None], array[None, None, None], array.T)
    )
    yield np.flip(copy_with_guard_pages(array))
    yield np.broadcast_to(copy_with_guard_pages(array.ravel()[:1]), array.shape)
    yield np.frombuffer(bytes(array.nbytes), array.dtype).reshape(array.shape)
    yield np.ndarray(array.shape, array.dtype, copy_with_guard_pages(np.zeros(array.nbytes + 2, np.uint8)), 1)
    yield array.astype(object)
    if array.dtype in (np.int32, np.int64):
        for k, old in enumerate(array.tolist()):
            for new in np.array([*EXTREMES, old - 1, old + 1, old + 4]).astype(array.dtype):
                yield copy_with_guard_pages(np.where(np.arange(len(array)) == k, new, array))
    elif array.dtype.kind == "f":
        yield copy_with_guard_pages(np.full_like(array, np.nan))


def mutate_value(value):
    yield from (None, "text", object(), 3, ())
    if isinstance(value, np.ndarray):
        yield from mutate_array(value)
    elif isinstance(value, tuple | list):
        yield from (value[:-1], [*value, value[-1]], (*value, value[-1]), list(value), value[::-1], value * 40)
        yield from mutate_one_item(value)
    elif isinstance(value, LazyPanels):
        pieces = list(value)
        yield from ([*pieces, pieces[0][:1]], pieces[:-1], itertools.cycle(pieces))
        yield from ([*pieces[:-1], mutated] for mutated in mutate_value(pieces[-1]))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (*EXTREMES, 2**64, value - 1, value + 1, 2 * value)
    elif isinstance(value, float):
        yield from (np.nan, np.inf, -np.inf, -1.0, 0.0)


def mutate_one_item(values):
    rebuild = getattr(values, "_make", type(values))
    for k, value in enumerate(values):
        for mutated in mutate_value(value):
            yield rebuild([*values[:k], mutated, *values[k + 1 :]])


def fuzz_arguments(function, *arguments):
    """The number of mutated calls, and the number of those that raised."""
    function(*arguments)
    call_count = error_count = 0
    with np.errstate(all="ignore"):
        for mutated in mutate_one_item(arguments):
            call_count += 1
            try:
                function(*mutated)
            except EXPECTED_ERRORS:
                error_count += 1
    return call_count, error_count


def create_guarded_array(*shape, dtype=np.float32):
    if not all(isinstance(extent, int) and 0 <= extent < 2000 for extent in shape):
        raise ValueError(f"shape {shape} has an extent outside [0, 2000)")
    return copy_with_guard_pages(np.full(shape, 0.5, dtype))


def create_native_cells(weights):
    isa = machine.get_instruction_set()
    return [_cpu.Cell(isa.name, False, pack_cell(cell, isa, "float32")) for cell in weights.cells]


def create_native_group(cells, strategy=STRATEGY):
    return _cpu.Group(cells, lambda *shape: [strategy], 99, 999)


def create_plan_arguments():
    """Three sequences in 11 of 12 rows."""
    return *(copy_with_guard_pages(np.array(table)) for table in ([2, 5, 4], [0, 2, 7], range(1, 12))), 1, 12


def fuzz_cell(precision, options=None, weights=None):
    def build_and_run(isa, float64, description):
        group = create_native_group([_cpu.Cell(isa, float64, description)])
        (I, H, P), dtype = description.sizes, np.float64 if float64 else np.float32
        h, c = create_guarded_array(1, 3, P, dtype=dtype), create_guarded_array(1, 3, H, dtype=dtype)
        for state in (h, (h, c)):
            group.try_call(create_guarded_array(3, 2, I, dtype=dtype), state, *DENSE)

    isa = machine.get_instruction_set()
    weights = weights or models.make_cell(49, 115, **options or {"P": 105, "peepholes": True})
    return fuzz_arguments(build_and_run, isa.name, precision == "float64", pack_cell(weights.cells[0], isa, precision))


def fuzz_residual():
    return fuzz_cell("int8", weights=create_per_tensor_weights(160, 10))


def fuzz_matrix():
    def build_and_run(isa, float64, description, inputs, outputs, x, threads):
        _cpu.Matrix(isa, float64, description, inputs, outputs).try_apply(x, threads)

    isa = machine.get_instruction_set()
    description = pack_matrix(create_guarded_array(300, 7), 1, create_guarded_array(300), isa, "float32")
    return fuzz_arguments(build_and_run, isa.name, False, description, 7, 300, create_guarded_array(50, 7), 2)


def fuzz_batched_matmul(transpose_a, transpose_b):
    a = create_guarded_array(2, *(7, 50) if transpose_a else (50, 7))
    b = create_guarded_array(2, *(19, 7) if transpose_b else (7, 19))
    isa = machine.get_instruction_set().name
    return fuzz_arguments(_cpu.batched_matmul, isa, False, a, transpose_a, b, transpose_b, 2)


def fuzz_attention(average_queries):
    query, key, value = (create_guarded_array(2, *shape) for shape in ((50, 6), (9, 6), (9, 10)))
    isa = machine.get_instruction_set().name
    return fuzz_arguments(_cpu.compute_attention, isa, False, query, key, value, 2, 0.5, average_queries, 2)


def fuzz_autotuner():
    def run_autotuner(candidates, seconds, work):
        autotuner = _cpu.Autotuner(candidates)
        for _ in range(30):
            autotuner.record_timing(seconds, work)
            assert 0 <= autotuner.get_candidate_index() < candidates

    return fuzz_arguments(run_autotuner, 3, 1.0, 2.0)


def fuzz_plan():
    group = create_native_group(create_native_cells(models.make_model(3, 5, 1, "both")))

    def build_and_run(*arguments):
        native_plan, B, rows = _cpu.Plan(*arguments), len(arguments[0]), arguments[-1]
        group.run_chunk(
            create_guarded_array(rows, 3),
            native_plan,
            0,
            99,
            (create_guarded_array(2, B, 5), create_guarded_array(2, B, 5)),
            create_guarded_array(rows, 10),
            create_guarded_array(rows, 10),
        )

    *rest, kept, stride, rows = create_plan_arguments()
    return np.add(
        fuzz_arguments(build_and_run, *rest, kept, stride, rows), fuzz_arguments(build_and_run, *rest, None, stride, 11)
    ).tolist()


def fuzz_group():
    def build_and_run(cells, strategy):
        create_native_group(cells, strategy).try_call(create_guarded_array(3, 4, 3), None, *DENSE)

    cells = create_native_cells(models.make_model(3, 5, 2))
    incompatible_cells = [
        *create_native_cells(models.make_model(3, 9, 2, "both")),
        *create_native_cells(models.make_model(5, 7, 1, "reverse")),
    ]
    incompatible_cells += create_native_cells(models.make_model(5, 5, kind="gru"))
    for count in (2, 3, 4):
        for combination in itertools.product([*cells, *incompatible_cells], repeat=count):
            with contextlib.suppress(ValueError):
                build_and_run(combination, STRATEGY)
    return fuzz_arguments(build_and_run, cells, STRATEGY)


def fuzz_run_chunk():
    bidirectional = create_native_group(create_native_cells(models.make_model(3, 5, 1, "both", P=2)))
    h, c = create_guarded_array(2, 3, 2), (create_guarded_array(3, 5), create_guarded_array(3, 5))
    deep = create_native_group(create_native_cells(models.make_model(3, 5, 3, "both")))
    fuzz_arguments(
        deep.run_chunk,
        create_guarded_array(12, 3),
        _cpu.Plan(*create_plan_arguments()),
        0,
        5,
        (create_guarded_array(6, 3, 5), create_guarded_array(6, 3, 5)),
        create_guarded_array(12, 10),
        None,
    )
    return fuzz_arguments(
        _cpu.Group.run_chunk,
        bidirectional,
        create_guarded_array(12, 3),
        _cpu.Plan(*create_plan_arguments()),
        1,
        4,
        (h, c),
        create_guarded_array(12, 4),
        create_guarded_array(12, 10),
    )


def fuzz_step(sizes):
    stack = create_native_group(create_native_cells(models.make_model(3, sizes)))

    def create_state_part():
        return (
            create_guarded_array(2, 4, 5)
            if sizes[0] == sizes[1]
            else tuple(create_guarded_array(4, size) for size in sizes)
        )

    arguments = (
        create_guarded_array(4, 3),
        (create_state_part(), create_state_part()),
        (create_guarded_array(4, sizes[1]), (create_state_part(), create_state_part())),
    )
    assert stack.try_step(*arguments) is not None
    return fuzz_arguments(_cpu.Group.try_step, stack, *arguments)


def fuzz_step_in_place():
    stack = create_native_group(create_native_cells(models.make_model(3, 5, 2)))
    arguments = (
        create_guarded_array(3, 3),
        (create_guarded_array(2, 6, 5), create_guarded_array(2, 6, 5)),
        None,
        [5, 0, 3],
    )
    assert stack.try_step(*arguments) is not None
    return fuzz_arguments(_cpu.Group.try_step, stack, *arguments)


def fuzz_call(x, lengths, offsets):
    bidirectional = create_native_group(
        create_native_cells(models.make_model(3, 5, 2, "both")), STRATEGY._replace(schedule=1)
    )
    arguments = (
        create_guarded_array(*x),
        (create_guarded_array(4, 4, 5), create_guarded_array(4, 4, 5)),
        lengths,
        offsets,
        False,
        True,
    )
    assert bidirectional.try_call(*arguments) is not None
    return fuzz_arguments(_cpu.Group.try_call, bidirectional, *arguments)


def fuzz_call_on_list():
    stack = create_native_group(create_native_cells(models.make_model(3, 5, 2)))
    sequences, state = [create_guarded_array(T, 3) for T in (2, 4)], (create_guarded_array(2, 2, 5),) * 2
    assert stack.try_call(sequences, state, *DENSE) is not None
    return fuzz_arguments(_cpu.Group.try_call, stack, sequences, state, *DENSE)


def fuzz_call_with_mask_and_reset():
    bidirectional = create_native_group(
        create_native_cells(models.make_model(3, 5, 2, "both")), STRATEGY._replace(schedule=2)
    )
    arguments = (
        create_guarded_array(2, 4, 3),
        (create_guarded_array(4, 2, 5), create_guarded_array(4, 2, 5)),
        None,
        None,
        False,
        True,
        np.array([[1, 0, 1, 1], [0, 0, 1, 1]], bool),
        np.array([[0, 1, 0, 1], [1, 0, 0, 0]], bool),
    )
    assert bidirectional.try_call(*arguments) is not None
    return fuzz_arguments(_cpu.Group.try_call, bidirectional, *arguments)


def fuzz_differentiable_layer(options):
    """Forward and backward passes, with every array adjacent to a guard page."""
    isa, cells = machine.get_instruction_set(), models.make_model(3, 5, 1, "both", **options).cells
    P, native_plan = cells[0].output_size, _cpu.Plan(*create_plan_arguments())

    def create_tensors():
        cell_tensors = cells[0].tensors
        return [
            [
                create_guarded_array(*cell_tensors[name].shape) if name in cell_tensors else None
                for name in DIFFERENTIABLE_FIELDS
            ]
            for _ in cells
        ]

    def build_layer(descriptions, orders, threads):
        return _cpu.DifferentiableLayer(isa.name, False, descriptions, orders, lambda *shape: [STRATEGY], threads)

    order = np.array(get_column_order(len(cells[0].kind.gates), 5, isa, np.dtype(np.float32)))
    layer_arguments = [pack_cell(cell, isa, "float32") for cell in cells], [order, order], 2
    layer, x, y = build_layer(*layer_arguments), create_guarded_array(12, 3), create_guarded_array(12, 2 * P)
    tape = copy_with_guard_pages(np.zeros(layer.get_tape_size(native_plan), np.float32))
    state = (
        create_guarded_array(2, 3, P)
        if cells[0].kind == "gru"
        else (create_guarded_array(2, 3, P), create_guarded_array(2, 3, 5))
    )
    forward, strategy = (create_tensors(), x, native_plan, state, y, tape), BackwardStrategy(2, 2, 2, 1, 3, 0, 1.0)
    backward = (
        create_tensors(),
        x,
        native_plan,
        tape,
        y,
        state,
        [create_guarded_array(12, 3), create_guarded_array(12, 3)],
        create_tensors(),
        strategy,
    )
    counts = [
        fuzz_arguments(lambda *arguments: build_layer(*arguments).forward(*forward), *layer_arguments),
        fuzz_arguments(_cpu.DifferentiableLayer.forward, layer, *forward),
        fuzz_arguments(_cpu.DifferentiableLayer.backward, layer, *backward),
    ]
    return np.sum(counts, axis=0).tolist()


def fuzz_module_functions():
    stack = create_native_group(create_native_cells(models.make_model(3, 5, 2)))

    def call_functions(isa, element, rounds, library, threads):
        _cpu.run_peak_loop(isa, element, rounds)
        _cpu.find_openmp(library)
        _cpu.borrow_openmp(threads)
        stack.try_call(create_guarded_array(4, 6, 3), None, *DENSE)

    return fuzz_arguments(call_functions, machine.get_instruction_set().name, 1, 10, "no such library", 2)


def fuzz_uninitialized_objects():
    """Objects on which `__init__` never ran, or failed, or ran again."""
    cells, native_plan = create_native_cells(models.make_model(3, 5)), _cpu.Plan(*create_plan_arguments())
    valid_group = create_native_group(cells)
    uninitialized_cell, uninitialized_plan, uninitialized_group = (
        kind.__new__(kind) for kind in (_cpu.Cell, _cpu.Plan, _cpu.Group)
    )
    rest = 0, 9, (create_guarded_array(1, 3, 5), create_guarded_array(1, 3, 5)), None, None
    attempts = [
        lambda: uninitialized_plan.__init__(*create_plan_arguments()[:-1], 2),
        lambda: create_native_group([uninitialized_cell]),
        lambda: valid_group.run_chunk(create_guarded_array(12, 3), uninitialized_plan, *rest),
        lambda: uninitialized_group.run_chunk(create_guarded_array(12, 3), native_plan, *rest),
        lambda: uninitialized_group.try_step(create_guarded_array(3), None, None),
        lambda: uninitialized_group.try_step(
            create_guarded_array(1, 3), (create_guarded_array(1, 1, 5), create_guarded_array(1, 1, 5)), None, [0]
        ),
        lambda: uninitialized_group.try_call(create_guarded_array(2, 3), None, *DENSE),
        *(lambda value=value: copy.copy(value) for value in (cells[0], native_plan, valid_group)),
        *(lambda value=value: pickle.dumps(value) for value in (cells[0], native_plan, valid_group)),
    ]
    for attempt in attempts:
        with pytest.raises(EXPECTED_ERRORS):
            attempt()
    valid_group.__init__(create_native_cells(models.make_model(3, 50)), print, 9, 9)
    valid_group.run_chunk(create_guarded_array(12, 3), native_plan, *rest)
    return len(attempts), len(attempts)


FUZZ_CASES = [
    *((fuzz_cell, precision) for precision in machine.ELEMENT_TYPES),
    *((fuzz_cell, "float32", {"kind": "gru", "reset_after": after}) for after in (True, False)),
    (fuzz_cell, "float32", {"kind": "rnn"}),
    (fuzz_residual,),
    (fuzz_matrix,),
    *((fuzz_batched_matmul, *flags) for flags in itertools.product((False, True), repeat=2)),
    *((fuzz_attention, average_queries) for average_queries in (False, True)),
    (fuzz_autotuner,),
    (fuzz_plan,),
    (fuzz_group,),
    (fuzz_run_chunk,),
    (fuzz_step, [5, 5]),
    (fuzz_step, [5, 9]),
    (fuzz_call, (4, 6, 3), None, None),
    *((fuzz_call, (4, 4, 3), kind([3, 4, 1, 2]), None) for kind in (list, np.array, np.int32, np.float32)),
    *((fuzz_call, (9, 3), None, kind([0, 3, 4, 7, 9])) for kind in (list, np.array, np.int32)),
    (fuzz_step_in_place,),
    (fuzz_call_on_list,),
    (fuzz_call_with_mask_and_reset,),
    *((fuzz_differentiable_layer, options) for options in ({"P": 2}, {"kind": "gru"})),
    (fuzz_module_functions,),
    (fuzz_uninitialized_objects,),
]


def run_fuzz_cases():
    counts = []
    for function, *arguments in FUZZ_CASES:
        print("running", function.__name__, *arguments, flush=True)
        counts.append(function(*arguments))
    return counts


def test_native_functions_validate_arguments(cpu, record_property):
    counts = run_isolated(run_fuzz_cases)
    record_property("mutated calls", sum(call_count for call_count, _ in counts))
    assert all(call_count >= error_count > 0 for call_count, error_count in counts)


def test_fuzz_cases_cover_native_module():
    def get_public_names(value):
        return {name for name in vars(value) if not name.startswith("_")}

    without_arguments = {"MAX_THREADS", "get_instruction_sets"}
    assert get_public_names(_cpu) - without_arguments == {
        "Cell",
        "Matrix",
        "Autotuner",
        "Plan",
        "Group",
        "DifferentiableLayer",
        "OnnxNode",  # in tests/serving/test_onnx_operator.py
        "batched_matmul",
        "compute_attention",
        "run_peak_loop",
        "find_openmp",
        "borrow_openmp",
    }
    assert (get_public_names(_cpu.Cell), get_public_names(_cpu.Plan), get_public_names(_cpu.Group)) == (
        set(),
        set(),
        {"run_chunk", "try_step", "try_call"},
    )

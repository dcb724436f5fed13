"""Concurrent calls on one model, and the number of threads per call."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pylstm
from pylstm.engines.cpu import get_default_thread_count, machine
from tests import models
from tests.compare import assert_identical
from tests.process import linux_only, read_process_status, run_isolated

LARGE = models.make_model(64, 260, 2)


def run_call_variants(lstm, seed):
    x = models.random_normal(1 + 5 * (seed % 4), 6 + seed, lstm.weights.input_size, seed=seed)
    lengths = [len(x[0]) - k % 5 for k in range(len(x))]
    return lstm(x), lstm(x, lengths=lengths), lstm.trace(x[0]), lstm.final(list(x)), lstm.step(x[:, 0].copy())


def test_eight_threads_share_one_model(cpu, precision):
    serial_model, shared = (cpu.load(LARGE, precision=precision, threads=threads) for threads in (1, 4))
    expected, start = [run_call_variants(serial_model, seed) for seed in range(8)], threading.Barrier(8)

    def run_calls(seed):
        start.wait()
        for _ in range(2):
            assert_identical(run_call_variants(shared, seed), expected[seed])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_calls, range(8)))


def test_eight_threads_share_one_new_plan(cpu):
    lstm, x = cpu.load(models.make_model(3, 9, 2, "both")), models.random_normal(190, 3)
    expected = lstm(x, plan=pylstm.SequencePlan.from_lengths(range(20)))
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            plan = pylstm.SequencePlan.from_lengths(range(20))
            assert_identical(list(pool.map(lambda shared: lstm(x, plan=shared), [plan] * 8)), [expected] * 8)


def count_started_workers(threads=None, one_core=False):
    if one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    x, before = models.random_normal(40, 30, 64), read_process_status("Threads")
    expected = pylstm.LSTM(LARGE, threads=1)(x)
    assert read_process_status("Threads") == before
    lstm = pylstm.LSTM(LARGE, threads=threads)
    assert_identical(lstm(x), expected)
    assert_identical(lstm(x[0])[0], expected[0][0])
    return read_process_status("Threads") - before


@linux_only
@pytest.mark.parametrize(
    ("threads", "one_core", "variable", "workers"),
    [(None, True, None, 0), (None, False, "1", 0), (3, False, "1", 2), (4, True, None, 3)],
    ids=["one core", "OMP_NUM_THREADS", "threads= wins", "four threads on one core"],
)
def test_worker_count(threads, one_core, variable, workers):
    assert run_isolated(count_started_workers, threads, one_core, environment={"OMP_NUM_THREADS": variable}) == workers


@pytest.fixture
def sixteen_cores(monkeypatch, tmp_path):
    """Thirty-two logical CPUs, in pairs, with no quota."""
    for cpu in range(32):
        write_files(tmp_path, {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 16},{cpu % 16 + 16}"})
    monkeypatch.setattr(machine, "_SYSFS_CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)
    monkeypatch.setattr(machine, "read_cgroup_quotas", lambda: [])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("value", "threads"), [("3", 3), (" 4 ", 4), ("5,2", 5), ("99", 16), ("", 16), ("0", 16), ("-2", 16), ("many", 16)]
)
def test_omp_num_threads(sixteen_cores, monkeypatch, value, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_default_thread_count() == threads


@pytest.mark.parametrize(("quotas", "threads"), [([], 16), ([0.25], 1), ([2.5], 2), ([8, 3], 3), ([64], 16)])
def test_smallest_quota_limits_thread_count(sixteen_cores, monkeypatch, quotas, threads):
    monkeypatch.setattr(machine, "read_cgroup_quotas", lambda: quotas)
    assert get_default_thread_count() == threads


V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b:c", {"a/b:c/cpu.max": "max 100000", "a/cpu.max": "100000 50000"}, [2]),
        ("0::/../outside", {"cpu.max": "300000 100000"}, [3]),
        ("5:cpuset:/x\n4:cpu,cpuacct:/docker/f00", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, [4]),
        ("4:cpu,cpuacct:/\n0::/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, []),
        ("", {}, []),
    ],
    ids=["version 2", "no limit", "a parent's", "outside the namespace", "version 1", "version 1, no limit", "none"],
)
def test_reads_cgroup_quotas(tmp_path, membership, files, quotas):
    write_files(
        tmp_path, {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{name}": text for name, text in files.items()}}
    )
    assert list(machine.read_cgroup_quotas(tmp_path)) == quotas


def test_pylstm_isa_selects_instruction_set(cpu, monkeypatch):
    assert cpu.name in cpu.load(models.make_cell_k()).engine
    with monkeypatch.context() as patch, pytest.raises(pylstm.DeviceError, match=f"PYLSTM_ISA.*mmx.*{cpu.name}"):
        patch.setenv("PYLSTM_ISA", "mmx")
        cpu.load(models.make_cell_k())

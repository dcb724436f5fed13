"""Builds the two native modules, in parallel and incrementally. Neither needs CUDA or ONNX Runtime to build."""

import hashlib
import os
import platform
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import Any

import pybind11
from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import setup

# The kernels are compiled once for each instruction set, through cpp/cpu/isa/<name>.cpp.
X86_FLAGS = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
    "sse2": [],
    "avx512vnni": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mfma"],
    "avxvnni": ["-mavx2", "-mfma", "-mavxvnni"],
}
ISA_FLAGS = X86_FLAGS if platform.machine().lower() in ("x86_64", "amd64") else {"neon": []}

# No contraction: every fused multiply-add is explicit, so that all tile shapes round identically.
FLAGS = ["-O3", "-falign-loops=64", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra", "-pthread"]
SOURCE_FLAGS = {f"cpp/cpu/isa/{isa}.cpp": flags for isa, flags in ISA_FLAGS.items()}
# These consist mostly of pybind11, which has no hot loops.
SOURCE_FLAGS |= {"cpp/cpu/bindings.cpp": ["-O2"], "cpp/cudnn/module.cpp": ["-O1"]}


def compute_fingerprint(object_path: Path, command: list[str]) -> str:
    """Hash `command`, and the contents of the project's files that the object's dependency file lists."""
    dependencies = [name for name in object_path.with_suffix(".d").read_text().split() if name.startswith("cpp/")]
    return hashlib.sha256(repr((command, [Path(name).read_bytes() for name in dependencies])).encode()).hexdigest()


def is_up_to_date(object_path: Path, command: list[str]) -> bool:
    try:
        stored = object_path.with_suffix(".sha256").read_text()
        return object_path.exists() and stored == compute_fingerprint(object_path, command)
    except FileNotFoundError:
        return False


class IncrementalBuild(build_ext):
    """Compiles the sources of all modules on one thread pool, and skips those whose inputs are unchanged."""

    force: bool

    def finalize_options(self) -> None:
        super().finalize_options()
        # An editable install would use a temporary directory, and discard the objects.
        self.build_temp = f"build/temp.{sysconfig.get_config_var('SOABI')}"
        # Always link: setuptools would skip a module by modification times, without regard to headers or flags.
        self.recompile_all = self.force
        self.force, self.parallel = True, len(self.extensions)

    def build_extensions(self) -> None:
        self.compile_serially, self.compiler.compile = self.compiler.compile, self.compile_sources
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as self.pool:
            super().build_extensions()

    def compile_sources(self, sources: list[str], **options: Any) -> list[str]:
        order = sorted(sources, key=lambda source: source not in SOURCE_FLAGS or "vnni" in source)  # longest first
        return list(self.pool.map(lambda source: self.compile_source(source, **options), order))

    def compile_source(self, source: str, extra_postargs: list[str], **options: Any) -> str:
        flags = [*extra_postargs, *SOURCE_FLAGS.get(source, []), "-MMD"]
        # An isolated build has a new include directory each time, so the version identifies pybind11's headers.
        command = [*self.compiler.compiler_so_cxx, *flags, repr(options["macros"]), pybind11.__version__]
        object_path = Path(self.compiler.object_filenames([source], output_dir=self.build_temp)[0])
        if self.recompile_all or not is_up_to_date(object_path, command):
            object_path.with_suffix(".sha256").unlink(missing_ok=True)
            self.compile_serially([source], extra_postargs=flags, **options)
            object_path.with_suffix(".sha256").write_text(compute_fingerprint(object_path, command))
        return str(object_path)


def create_extension(name: str, patterns: list[str]) -> Pybind11Extension:
    return Pybind11Extension(
        f"pylstm._{name}",
        [path for pattern in patterns for path in sorted(glob(f"cpp/{pattern}.cpp"))],
        libraries=["dl"],
        cxx_std=17,
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
    )


# ONNX Runtime loads _cpu as its custom operator library, so the operator shares the engine's code.
CPU_SOURCES = ["bindings", *(f"isa/{isa}" for isa in ISA_FLAGS), "forward/*", "backward/*", "threads/*"]
modules = [create_extension("cudnn", ["cudnn/*"]), create_extension("cpu", [f"cpu/{name}" for name in CPU_SOURCES])]
setup(ext_modules=modules, cmdclass={"build_ext": IncrementalBuild})

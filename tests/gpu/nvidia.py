"""Downloads the real libraries that the GPU tests use without a GPU: `python tests/gpu/nvidia.py`.

They go to a cache outside the repository, without their dependencies, and later runs reuse them. cuDNN is the one that
torch installs, because a process cannot load two versions of it.
"""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pylstm")

# Each directory, and what is installed in it. CuPy's wheel is built for one version of Python.
WHEELS = {
    "cuda": ["nvidia-cuda-nvrtc==13.5.79", "nvidia-cuda-runtime==13.5.76", "nvidia-cuda-crt==13.5.79"],
    "cupy": ["cupy-cuda13x==14.3.0", "cuda-pathfinder==1.10.2"],
}


def get_directory(name):
    version = WHEELS[name][0].partition("==")[2]
    return CACHE / "-".join([name, version, *[sys.implementation.cache_tag] * (name == "cupy")])


def find_file(relative):
    """A file of those wheels, in the cache or else among the installed packages and the CUDA toolkit, or None."""
    roots = [*map(get_directory, WHEELS), *map(Path, filter(None, sys.path))]
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), relative.removeprefix("nvidia/cu13/"))
    return next((path for path in [*(root / relative for root in roots), toolkit] if path.exists()), None)


def download_wheels(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as staging:  # so that a broken download never looks complete
        target = Path(staging, name)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
        subprocess.run([*pip, "--target", target, *WHEELS[name]], check=True)
        if not get_directory(name).exists():
            target.rename(get_directory(name))


if __name__ == "__main__":
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        print("NVIDIA's wheels are for Linux. The tests that need them will be skipped.")
        sys.exit()
    for name in WHEELS:
        if not get_directory(name).exists():
            print(f"Downloading {' '.join(WHEELS[name])} to {get_directory(name)}", flush=True)
            download_wheels(name)

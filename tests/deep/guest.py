"""A minimal Debian sysroot with Python, NumPy and pytest, for an emulator. Creating it needs no root privileges."""

import functools
import shutil
import sys

from tests.deep.tree import BUILD_DIRECTORY, build_project, require_programs, run_command

EXTRAS = {"arm64": [], "amd64": ["busybox-static", "linux-image-cloud-amd64"]}  # to boot in Bochs
MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}
APT_SOURCE = "deb http://deb.debian.org/debian trixie main"  # the first release with Python 3.12 or later
WHEELS = ["numpy", "ml_dtypes", "pytest", "setuptools", "pybind11"]


def extract_packages(architecture, packages, directory):
    """Debian packages and their dependencies, from APT_SOURCE."""
    require_programs("apt-get", "dpkg-deb")
    state = BUILD_DIRECTORY / f"apt-{architecture}"
    shutil.rmtree(state / "archives", ignore_errors=True)
    for partial in ("lists/partial", "archives/partial"):
        (state / partial).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    (state / "sources.list").write_text(APT_SOURCE + "\n")
    settings = {
        "Dir::Etc::sourcelist": state / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run_command(*apt, "update")
    run_command(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    for package in (state / "archives").glob("*.deb"):
        run_command("dpkg-deb", "--extract", package, directory)


def get_sysroot(architecture):
    """The guest's root directory, which is cached across runs."""
    directory, machine = BUILD_DIRECTORY / f"debian-{architecture}", MACHINES[architecture]
    if not (directory / "ready").exists():
        extract_packages(architecture, ["python3", "libpython3-dev", "libstdc++6", *EXTRAS[architecture]], directory)
        for name in ("bin", "lib", "lib64", "sbin"):  # the links of a merged /usr
            if not (directory / name).exists():
                (directory / name).symlink_to(f"usr/{name}")
        version = (directory / "usr/bin/python3").resolve().name.removeprefix("python")
        target = [f"--target={directory}/usr/lib/python3/dist-packages", f"--python-version={version}"]
        platforms = [f"--platform={tag}_{machine}" for tag in ("manylinux_2_28", "manylinux2014")]
        run_command(
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-warn-conflicts",
            "--only-binary=:all:",
            *target,
            *platforms,
            *WHEELS,
        )
        (directory / "ready").touch()
    return directory


def get_python_command(architecture, cpu="max"):
    """The command that runs the guest's Python under QEMU, on a model of CPU."""
    emulator, directory = f"qemu-{MACHINES[architecture]}", get_sysroot(architecture)
    require_programs(emulator)
    return emulator, "-cpu", cpu, "-L", directory, directory / "usr/bin/python3"


@functools.cache
def build_for_guest(architecture):
    """A copy of the project, built by its own setup.py for the guest's Python."""
    compiler, headers = f"{MACHINES[architecture]}-linux-gnu-g++", get_sysroot(architecture) / "usr/include"
    flags = f"-I{next(headers.glob('python3.*'))} -idirafter {headers}"
    return build_project(architecture, compiler, flags, get_python_command(architecture))

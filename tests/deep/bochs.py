"""Running Python on Linux inside Bochs, the one packaged emulator that executes AVX-512 instructions."""

import shutil
import subprocess
from pathlib import Path

from tests.deep import guest
from tests.deep.tree import BUILD_DIRECTORY, require_programs, run_command

LOADER = ["/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32"]
UNUSED = shutil.ignore_patterns(
    "boot", "modules", "share", "include", "*.a", "setuptools", "pybind11", "perl*", "tests"
)
# Bochs reports sizes for the compacted register state that make Linux turn all of AVX off.
KERNEL_OPTIONS = (
    "console=ttyS0,115200 quiet mitigations=off nokaslr clearcpuid=xsaves,xsavec,pku,fsrm cryptomgr.notests"
)
INIT = """#!/bin/busybox sh
/bin/busybox mount -t devtmpfs none /dev
cd /project
export OPENBLAS_NUM_THREADS=1 OPENBLAS_CORETYPE=Haswell PATH=/usr/bin
{script}
echo "exit status $?"
/bin/busybox sleep 1
/bin/busybox poweroff -f
"""
CONFIGURATION = """
memory: guest=1024, host=1024
cpu: model={model}, ips=200000000
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console.txt
display_library: term
speaker: enabled=0
sound: driver=dummy
log: bochs.txt
panic: action=fatal
"""


def _create_boot_image(directory, tree, script):
    files, disc = directory / "files", directory / "disc"
    shutil.copytree(guest.get_sysroot("amd64"), files, symlinks=True, ignore=UNUSED)
    shutil.copytree(tree, files / "project", ignore=shutil.ignore_patterns("build", "golden"))
    for name in ("tmp", "dev"):
        (files / name).mkdir(exist_ok=True)
    (files / "init").write_text(INIT.format(script=script))
    (files / "init").chmod(0o755)
    disc.mkdir()
    run_command("sh", "-c", "find . | cpio --quiet -o -H newc > ../disc/initrd", cwd=files)
    shutil.copy(next(guest.get_sysroot("amd64").glob("boot/vmlinuz-*")), disc / "linux")
    for part in LOADER:
        shutil.copy(part, disc)
    (disc / "isolinux.cfg").write_text(f"default /linux initrd=/initrd {KERNEL_OPTIONS}\n")
    boot = ["-b", Path(LOADER[0]).name, "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    run_command("xorriso", "-as", "mkisofs", "-quiet", "-o", directory / "boot.iso", *boot, disc)
    shutil.rmtree(files)


def run_shell(model, tree, script):
    """Boot a CPU of this model, run a shell script in a copy of `tree`, and fail unless it succeeds."""
    require_programs("bochs", "cpio", "xorriso", *LOADER)
    directory = BUILD_DIRECTORY / f"bochs-{model}"
    shutil.rmtree(directory, ignore_errors=True)
    _create_boot_image(directory, tree, script)
    (directory / "bochsrc").write_text(CONFIGURATION.format(model=model))
    (directory / "commands").write_text("continue\nquit\n")  # for the debugger, in which Debian's build starts
    with open(directory / "screen.txt", "w") as screen:
        command = ["env", "TERM=vt100", "bochs", "-q", "-f", "bochsrc", "-rc", "commands"]
        subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=screen, stderr=screen, timeout=3600)
    console = (directory / "console.txt").read_text(errors="replace")
    print(console)
    assert "exit status 0" in console

"""Runs clang-tidy on the translation units of a finished build, and fails if any C++ file of the
repository is in none of them.

    python .ci/tidy.py BUILD_FOLDER
"""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDED = re.compile(r"^\.+ (/.+)$")


# These are built by projects of their own.
STRAYS = ["examples/dlpack/module.cpp", "examples/python/csrc/nccl.cu", "tests/gpu/kernels.cu"]
# A script builds the C example.
C_SOURCES = ["examples/c/model.c", "examples/c/train.c"]
# Their job is to define the headers' bodies.
BODIES = ("gradsync_compiled.cpp", "gradsync_c.cpp")
# tests/python/lint.sh checks what includes PyTorch.
NEED_TORCH = (
    "examples/libtorch/",
    "examples/python/csrc/",
    "include/gradsync/adapters/torch",
    "include/gradsync/backend/c10d",
    "include/gradsync/backend/detail/c10d/",
    "include/gradsync/elastic/c10d",
    "tests/libtorch/",
    "tests/python/",
)


def unit_of_programs(build: str, programs: list[dict[str, str]]) -> dict[str, str]:
    """One unit for these programs and the strays, so that the library is checked once for all."""
    file = Path(build, "programs.cpp").resolve()
    sources = [*(unit["file"] for unit in programs), *(ROOT / name for name in STRAYS)]
    file.write_text(
        "".join(
            f'#define main main_{n}\n#include "{source}"\n#undef main\n'
            for n, source in enumerate(sources)
        )
    )
    pypi = Path(build, "pypi").resolve()  # .ci/run installs the DLPack module's requirements there
    folders = [pypi / "nanobind/include", pypi / "tvm_ffi/include", sysconfig.get_path("include")]
    flags = [f"-isystem{folder}" for folder in folders]
    flags += [flag for unit in programs for flag in flags_of(unit)]
    return {"file": str(file), "command": shlex.join(["c++", *flags, "-o"])}


def flags_of(unit: dict[str, str]) -> list[str]:
    words = shlex.split(unit["command"])
    return words[1 : words.index("-o")]


def tidy(unit: dict[str, str]) -> tuple[bool, set[Path]]:
    """Whether one unit is clean, and the files that are in it."""
    command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit["file"]]
    if unit["file"].endswith(BODIES):
        command.append("--checks=-misc-definitions-in-headers")
    began = time.monotonic()
    run = subprocess.run(
        [*command, "--", "-xc" if unit["file"].endswith(".c") else "-xc++", *flags_of(unit), "-H"],
        capture_output=True,
        text=True,
        check=False,
    )
    files = {Path(unit["file"]).resolve()}
    for line in run.stderr.splitlines():
        if included := INCLUDED.match(line):
            files.add(Path(included[1]).resolve())
    verdict = "ok    " if run.returncode == 0 else "FAILED"
    print(f"{verdict} {time.monotonic() - began:3.0f} s  {unit['file']}\n{run.stdout}", end="")
    return run.returncode == 0, files


def main(build: str) -> int:
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    units = {unit["file"]: unit for unit in commands if "nvcc" not in unit["command"].split()[0]}
    # The trainer stays apart, since its namespace has the name of the others' function.
    small = re.compile(
        re.escape(f"{ROOT}/") + "(examples/(?!train/)|bench/(race|table)/|tests/benchmarking/)"
    )
    programs = [units.pop(file) for file in list(units) if small.match(file)]
    for name in C_SOURCES:
        command = shlex.join(["cc", "-std=c11", f"-I{ROOT / 'include'}", "-o"])
        units[name] = {"file": str(ROOT / name), "command": command}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(tidy, [unit_of_programs(build, programs), *units.values()]))

    checked = set().union(*(files for _, files in results))
    listing = ["git", "ls-files", "*.hpp", "*.cpp", "*.cuh", "*.cu", "*.h", "*.c"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    missed = [n for n in names if ROOT / n not in checked and not n.startswith(NEED_TORCH)]
    for name in missed:
        print(f"clang-tidy did not see {name}")
    return int(bool(missed) or not all(clean for clean, _ in results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

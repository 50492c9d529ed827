"""Compiles the headers with $CXX, which may be nvcc. PyTorch's are left to tests/python."""

import os
import re
import shutil
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tools import INCLUDE, LIBRARY, attempt, headers, run, setting

COMPILER = os.environ.get("CXX", "g++")
NVCC = Path(COMPILER).name == "nvcc"
NEEDS = {
    "torch": r"<(torch|ATen|c10)/",
    "mpi": r"<mpi\.h>",
    "gloo": r"<gloo/",
    "cuda": r"<(cuda|cub/|thrust/)",
    "nccl": r"<nccl\.h>",
    "benchmark": r"<benchmark/",
    "dlpack": r"<dlpack/",
}


@cache
def needs(header: str) -> frozenset[str]:
    text = (LIBRARY / header).read_text().split("#ifndef GRADSYNC_COMPILED")[0]
    own = {name for name, pattern in NEEDS.items() if re.search("#include " + pattern, text)}
    return frozenset(own.union(*map(needs, re.findall(r'#include "gradsync/(.+)"', text))))


def chosen() -> list[str]:
    """The headers for this compiler whose third-party libraries are here."""
    usable = [header for header in headers() if needs(header) <= set(setting("LIBRARIES"))]
    usable = [header for header in usable if not header.endswith("-inl.hpp")]
    return [header for header in usable if header.endswith(".cuh") == NVCC]


def flags() -> list[str]:
    paths = [word for path in setting("SYSTEM_INCLUDES") for word in ("-isystem", path)]
    warnings = ["-Werror=all-warnings"] if NVCC else ["-Wall", "-Wextra", "-Werror"]
    return ["-std=c++20", f"-I{INCLUDE}", "-DOMPI_SKIP_MPICXX", *paths, *warnings]


class Headers(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def source(self, name: str, included: list[str]) -> Path:
        path = self.folder / (name.replace("/", "-") + (".cu" if NVCC else ".cpp"))
        path.write_text("".join(f"#include <gradsync/{header}>\n" for header in included))
        return path


def library() -> list[str]:
    """Without the benchmark, which takes long to compile and has a test program of its own."""
    return [header for header in chosen() if not header.startswith("benchmarking/")]


class Together(Headers):
    def test_all_headers_link_from_two_translation_units(self):
        # Under nvcc the others come along, since a trainer's .cu file includes them too.
        included = library() + (["gradsync.hpp", "sparse.hpp", "buffers.hpp"] if NVCC else [])
        unit = self.folder / "unit.o"
        run(COMPILER, *flags(), "-c", self.source("all", included * 2), "-o", unit)
        # A definition that is not inline is now in both copies, which the linker refuses.
        twin = shutil.copy(unit, self.folder / "twin.o")
        run("ld", "--relocatable", unit, twin, "-o", self.folder / "both.o")

    @unittest.skipIf(NVCC, "the compiled target is built by the host compiler")
    def test_all_headers_compile_without_the_bodies(self):
        source = self.source("all", library())
        run(COMPILER, *flags(), "-DGRADSYNC_COMPILED", "-fsyntax-only", source)
        for header in ("testing/conformance.hpp", "adapter_access.hpp"):
            source = self.source("one", [header])
            run(COMPILER, *flags(), "-DGRADSYNC_COMPILED", "-fsyntax-only", source)

    @unittest.skipIf(NVCC, "the host compiler's optimisation level is what a program mixes")
    def test_the_definitions_do_not_depend_on_the_optimisation_level(self):
        def ours(level: str) -> str:
            text = run(COMPILER, *flags(), level, "-E", self.source("core", ["gradsync.hpp"]))
            parts = re.split(r'^# \d+ "(.*)".*\n', text, flags=re.M)
            files = zip(parts[1::2], parts[2::2], strict=True)
            return "".join(
                "".join(code.split()) for file, code in files if file.startswith(str(LIBRARY))
            )

        self.assertTrue(ours("-O0") == ours("-O2") != "")


class Alone(Headers):
    def test_each_header_compiles_alone(self):
        def complaint(header: str) -> str:
            source = self.source(header, [header])
            mode = ["-ptx", "-o", source.with_suffix(".ptx")] if NVCC else ["-fsyntax-only"]
            succeeded, output = attempt(COMPILER, *flags(), *mode, source)
            return "" if succeeded else f"{header}:\n{output[:1500]}\n"

        self.assertGreater(len(chosen()), 0)
        with ThreadPoolExecutor(int(os.environ.get("JOBS", "1"))) as pool:
            complaints = "".join(pool.map(complaint, chosen()))
        self.assertFalse(complaints, complaints)


if __name__ == "__main__":
    unittest.main()

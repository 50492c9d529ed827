"""Builds the quickstart outside the checkout, in each way that docs/installing.md describes."""

import json
import os
import re
import shlex
import shutil
import tempfile
import unittest
from pathlib import Path

from tools import INCLUDE, ROOT, attempt, headers, run, setting

CMAKE = os.environ.get("CMAKE", "cmake")
CONSUMERS = Path(__file__).parent / "consumer"
QUICKSTART = ROOT / "examples" / "quickstart.cpp"
GREETING = "weight: 1.5, head: absent\n"


class Packaging(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(tempfile.mkdtemp(prefix="gradsync "))  # paths may have spaces
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        cls.source = cls.folder / "source"
        leftovers = shutil.ignore_patterns("build", "__pycache__", ".*cache")
        for name in (".cmake", "include", "examples", "tests", "bench"):
            shutil.copytree(ROOT / name, cls.source / name, ignore=leftovers)
        for name in ("CMakeLists.txt", "LICENSE"):
            shutil.copy(ROOT / name, cls.source)

        # The package is made where no optional dependency is found, and used where they are.
        cls.build = cls.folder / "build"
        absent = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("MPI", "CUDAToolkit")]
        run(CMAKE, "-S", cls.source, "-B", cls.build, "-DGRADSYNC_BUILD_EXAMPLES=OFF", *absent)
        run(CMAKE, "--install", cls.build, "--prefix", cls.folder / "first")
        cls.prefix = (cls.folder / "first").rename(cls.folder / "moved")

    def configure(self, consumer: str, *options: str) -> tuple[Path, bool, str]:
        project = Path(tempfile.mkdtemp(dir=self.folder))
        shutil.copy(CONSUMERS / consumer / "CMakeLists.txt", project)
        shutil.copy(QUICKSTART, project)
        build = project / "build"
        succeeded, output = attempt(
            CMAKE, "-S", project, "-B", build, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options
        )
        return build, succeeded, " ".join(output.split())

    def check_quickstart(self, consumer: str, option: str, headers_under: Path) -> Path:
        build, succeeded, output = self.configure(consumer, option, "-DCMAKE_CXX_FLAGS=")
        self.assertTrue(succeeded, output)
        run(CMAKE, "--build", build)
        self.assertEqual(run(build / "trainer"), GREETING)

        # Nothing else is compiled, and with nothing but the standard and the path.
        self.assertEqual([path.name for path in build.rglob("*.cpp.o")], ["quickstart.cpp.o"])
        commands = json.loads((build / "compile_commands.json").read_text())
        (entry,) = [each for each in commands if each["file"].endswith("quickstart.cpp")]
        words = shlex.split(entry["command"].replace(" -I", " -I "))
        flags = {word for word in words if word.startswith("-")}
        self.assertLessEqual(flags, {"-I", "-isystem", "-std=gnu++20", "-pthread", "-o", "-c"})
        path = words[words.index("-I" if "-I" in flags else "-isystem") + 1]
        self.assertTrue(Path(path).is_relative_to(headers_under), path)
        return build

    def test_find_package_works_after_the_prefix_has_moved(self):
        self.check_quickstart("installed", f"-DCMAKE_PREFIX_PATH={self.prefix}", self.prefix)

    def test_the_package_has_every_header_and_no_path_of_this_machine(self):
        files = [path for path in self.prefix.rglob("*") if path.is_file()]
        library = self.prefix / "include" / "gradsync"
        others = [path for path in files if not path.is_relative_to(library)]
        self.assertEqual(len(files) - len(others), len(headers()))
        self.assertEqual({path.suffix or path.name for path in others}, {".cmake", "LICENSE"})
        for path in others:
            self.assertNotIn(self.folder.name, path.read_text(), path)

    def test_an_archive_from_cpack_works_where_it_is_unpacked(self):
        run(CMAKE, "--build", self.build, "--target", "package")
        (archive,) = self.build.glob("gradsync-*.tar.gz")
        numbers = re.findall(r"VERSION_\w+ (\d+)", (INCLUDE / "gradsync/version.hpp").read_text())
        self.assertEqual(archive.name, f"gradsync-{'.'.join(numbers)}.tar.gz")
        run(CMAKE, "-E", "tar", "xf", archive, cwd=self.folder)
        prefix = self.folder / archive.name.removesuffix(".tar.gz")
        self.check_quickstart("installed", f"-DCMAKE_PREFIX_PATH={prefix}", prefix)

    def test_fetch_content_brings_no_tests_examples_or_install_rules(self):
        git = ["git", "-C", self.source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        run(*git, "init", "--initial-branch=main")
        run(*git, "add", ".")
        run(*git, "commit", "--no-gpg-sign", "--message=The working tree")
        build = self.check_quickstart(
            "fetched", f"-DGRADSYNC_URL={self.source.as_uri()}", self.folder
        )
        ctest = Path(CMAKE).with_name("ctest")
        self.assertIn("Total Tests: 0", run(ctest, "--show-only", cwd=build))
        cache = (build / "CMakeCache.txt").read_text()
        ours = r"^(?:DOCTEST|Eigen3|CPACK|GRADSYNC_SANITIZE|CMAKE_BUILD_TYPE:STRING=\w).*"
        self.assertEqual(re.findall(ours, cache, re.M), [])
        run(CMAKE, "--install", build, "--prefix", build / "prefix")
        self.assertFalse((build / "prefix").exists())

    def test_a_bare_compiler_needs_only_the_include_path(self):
        program = self.folder / "bare"
        compiler = os.environ.get("CXX", "g++")
        run(
            compiler,
            "-std=c++20",
            "-I",
            self.source / "include",
            "-pthread",
            QUICKSTART,
            "-o",
            program,
        )
        self.assertEqual(run(program), GREETING)

    def test_the_compiled_target_has_the_bodies_and_the_users_file_has_none(self):
        build, succeeded, output = self.configure("compiled", f"-DCMAKE_PREFIX_PATH={self.prefix}")
        self.assertTrue(succeeded, output)
        run(CMAKE, "--build", build)
        self.assertEqual(run(build / "trainer"), GREETING)
        (unit,) = build.rglob("quickstart.cpp.o")
        symbols = run("nm", "--demangle", unit)
        self.assertIn("U gradsync::ReducerBase::add(", symbols)
        self.assertNotIn("Launcher", symbols)

    def test_a_c_project_finds_the_package_and_a_library_on_it_can_be_exported(self):
        for languages in ("C", "CXX"):
            _, succeeded, output = self.configure(
                "exported", f"-DCMAKE_PREFIX_PATH={self.prefix}", f"-DLANGUAGE={languages}"
            )
            self.assertTrue(succeeded, output)

    def test_components_bring_their_libraries(self):
        present = setting("COMPONENTS")
        build, succeeded, output = self.configure(
            "components",
            f"-DCMAKE_PREFIX_PATH={self.prefix}",
            f"-DNEEDED={';'.join(present)}",
            "-DWANTED=ucx",
            *os.environ.get("GRADSYNC_HINTS", "").splitlines(),
        )
        self.assertTrue(succeeded, output)
        self.assertIn("ucx found: FALSE", output)
        run(CMAKE, "--build", build)
        for name in present:
            run(build / f"uses_{name}")

    def test_a_missing_dependency_is_named(self):
        _, succeeded, output = self.configure(
            "components",
            f"-DCMAKE_PREFIX_PATH={self.prefix}",
            "-DNEEDED=mpi;nccl;gloo;ucx;c",
            "-DGLOO_LIBRARY=",
            "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON",
            "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON",
        )
        self.assertFalse(succeeded)
        self.assertIn("gradsync::mpi needs MPI (on Debian, libopenmpi-dev).", output)
        self.assertIn("gradsync::nccl needs the CUDA Toolkit", output)
        self.assertIn("gradsync::gloo needs Gloo (on Debian, libgloo-dev", output)
        self.assertIn("gradsync::c needs a package that was built with GRADSYNC_BUILD_C=ON", output)
        self.assertIn("gradsync::ucx needs a component of that name", output)


if __name__ == "__main__":
    unittest.main()

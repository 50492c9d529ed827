"""Installs the C library of the build in $GRADSYNC_BUILD, and uses it outside the checkout."""

import ctypes
import os
import re
import shlex
import shutil
import tempfile
import unittest
from pathlib import Path

from tools import LIBRARY, ROOT, attempt, run

CMAKE = os.environ.get("CMAKE", "cmake")
EXAMPLE = ROOT / "examples" / "c"
HEADER = (LIBRARY / "c_api.h").read_text()
FUNCTIONS = set(re.findall(r"^\w[\w *]* (gradsync_\w+)\(", HEADER, re.M))
WITH_MPI, WITH_GLOO = 1, 2


class InstalledLibrary(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(tempfile.mkdtemp(prefix="gradsync "))  # paths may have spaces
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        run(CMAKE, "--install", os.environ["GRADSYNC_BUILD"], "--prefix", cls.folder / "first")
        cls.prefix = (cls.folder / "first").rename(cls.folder / "moved")
        (cls.library,) = cls.prefix.rglob("libgradsync.so")
        cls.features = ctypes.CDLL(str(cls.library)).gradsync_features()
        cls.sources = shutil.copytree(EXAMPLE, cls.folder / "trainer")
        os.environ["PKG_CONFIG_PATH"] = str(cls.library.parent / "pkgconfig")
        os.environ["GRADSYNC_BUILD_DIR"] = str(cls.folder / "script")
        cls.output = run(cls.sources / "run.sh")
        cls.trainer = cls.folder / "script" / "train"

    def check_training(self, output: str, ranks: int):
        self.assertIn(f"{ranks} ranks match one process", output)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        self.assertLess(losses[-1], losses[0] / 4, output)

    def test_the_script_trains_on_processes_with_the_library_that_pkg_config_finds(self):
        self.check_training(self.output, 3)
        self.assertEqual(list(self.trainer.parent.rglob("libgradsync*")), [])

    def test_the_trainer_shards_and_refuses_bad_flags(self):
        self.check_training(run(self.trainer, "--sharded", "--ranks", "4"), 4)
        self.check_training(run(self.trainer, "--backend", "threads", "--ranks", "2"), 2)
        for flags in (["--ranks", "0"], ["--ranks", "2x"], ["--ranks"], ["--backend", "x"]):
            succeeded, output = attempt(self.trainer, *flags)
            self.assertFalse(succeeded)
            self.assertIn("usage:", output)

    def test_the_trainer_runs_under_mpirun(self):
        if not shutil.which("mpirun"):
            self.skipTest("needs mpirun")
        settings = ROOT / "examples" / "mpi_on_one_host.sh"
        mpirun = ["bash", "-c", 'source "$0" && exec mpirun --bind-to none -n 2 "$@"', settings]
        for backend, feature in (("mpi", WITH_MPI), ("environment", WITH_GLOO)):
            succeeded, output = attempt(*mpirun, self.trainer, "--backend", backend)
            self.assertEqual(succeeded, bool(self.features & feature), output)
            if succeeded:
                self.check_training(output, 2)
            else:
                self.assertIn("built without", output)

    def test_strict_c11_links_the_static_library_with_pkg_configs_flags(self):
        flags = shlex.split(run("pkg-config", "--static", "--cflags", "--libs", "gradsync"))
        flags[flags.index("-lgradsync")] = "-l:libgradsync.a"
        strict = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"]
        run("cc", *strict, "train.c", "model.c", *flags, "-o", "static", cwd=self.sources)
        self.check_training(run(self.sources / "static"), 3)

    def test_a_cmake_project_in_c_alone_links_both_libraries(self):
        shutil.copy(Path(__file__).parent / "consumer" / "c" / "CMakeLists.txt", self.sources)
        build = self.folder / "cmake"
        run(CMAKE, "-S", self.sources, "-B", build, f"-DCMAKE_PREFIX_PATH={self.prefix}")
        run(CMAKE, "--build", build)
        for program in ("train", "train_static"):
            self.check_training(run(build / program, "--ranks", "2"), 2)

    def test_the_library_exports_the_headers_functions_and_nothing_else(self):
        symbols = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", self.library)
        self.assertEqual(set(symbols.split()), FUNCTIONS)

    def test_the_reference_has_every_prototype_constant_and_field(self):
        page = " ".join((ROOT / "docs" / "c-reference.md").read_text().split())
        code = re.sub(r"/\*.*?\*/", "", HEADER, flags=re.S)
        prototypes = re.findall(r"^\w[\w *]* gradsync_\w+\([^;]*;", code, re.M)
        constants = re.findall(r"(GRADSYNC_\w+) =", code)
        fields = re.findall(r"^  ([\w *]+ \w+);", code, re.M)
        wanted = [" ".join(each.split()) for each in (*prototypes, *constants, *fields)]
        self.assertGreater(len(wanted), 180)
        self.assertEqual([each for each in wanted if each not in page], [])


if __name__ == "__main__":
    unittest.main()

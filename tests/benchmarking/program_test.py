"""The benchmark's program and bench/run.sh, run as a user runs them."""

import importlib.util
import json
import math
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CLEAN = "embed.weight 300 250\nfc.weight 129 3 11\nfc.bias 129\nscale []\n"
ELEMENTS = 300 * 250 + 129 * 3 * 11 + 129 + 1


class Program(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.json = self.folder / "table.json"
        self.model = self.folder / "model.txt"
        self.model.write_text(CLEAN)

    def attempt(self, command, **environment):
        return subprocess.run(
            command,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=200,
            check=False,
        )

    def start(self, flags, mpi=0, **environment):
        """On thread ranks, or on `mpi` ranks of mpirun."""
        launcher = [ROOT / "tests/support/mpirun.sh", str(mpi)] if mpi else []
        backend = [] if mpi or "--backend" in flags else ["--backend", "threads"]
        words = [self.model if word == "MODEL" else word for word in flags.split()]
        program = [os.environ["GRADSYNC_PROGRAM"], "--steps", "3", "--json", self.json]
        return self.attempt([*launcher, *program, *backend, *words], **environment)

    def rows(self, flags, status=0, **more):
        self.done = self.start(flags, **more)
        self.assertEqual(self.done.returncode, status, self.done.stderr)
        self.table = json.loads(self.json.read_text())
        return self.table["rows"]

    def assert_refused(self, done, words):
        self.assertEqual(done.returncode, 2, done.stderr)
        self.assertEqual(done.stderr.count(words), 1, done.stderr)


class Figures(Program):
    def test_a_row_has_the_figures_of_nccl_tests(self):
        whole, sharded = self.rows("--model MODEL --ranks 3 --bucketing by-size,sharded")
        self.assertEqual((self.table["format"], self.table["version"]), ("gradsync-benchmark", 1))
        for row, trips in ((whole, 2), (sharded, 1)):
            time, baseline = row["seconds"], row["baseline"]
            self.assertEqual((row["bytes"], row["tensors"], row["steps"]), (4 * ELEMENTS, 4, 3))
            self.assertTrue(0 < time["p10"] <= time["median"] <= time["p90"])
            self.assertTrue(0 < row["exposed_seconds"]["median"] < time["median"])
            self.assertAlmostEqual(row["algbw"] * 1e9 * time["median"] / (4 * ELEMENTS), 1)
            self.assertAlmostEqual(row["busbw"] / row["algbw"], trips * 2 / 3)
            self.assertAlmostEqual(row["speedup"], baseline["seconds"]["median"] / time["median"])
            self.assertAlmostEqual(row["bytes_sent"] / (4 * ELEMENTS), trips * 2 / 3, delta=0.05)
            self.assertTrue(0 < row["error"] < 2**-23 and 0 < baseline["error"] < 2**-23)

    def test_every_way_in_has_the_error_of_one_rounding_of_its_type(self):
        rows = self.rows("--model MODEL --dtype all --way all --precision all --steps 1")
        self.assertEqual(len(rows), 4 * 4 * 2)
        for row in rows:
            widened = row["precision"] == "main-grad" and "16" in row["dtype"]
            bits = {"fp64": 53, "fp32": 24, "fp16": 11, "bf16": 8}[row["dtype"]]
            # fp32 holds the sum of two 16-bit values, unless they are far apart.
            low, high = (0, 2**-24) if widened else (2**-bits / 8, 2**-bits)
            self.assertTrue(low <= row["error"] < high or bits == 53 and row["error"] == 0, row)

    def test_a_shard_of_one_element_whose_terms_cancel_is_not_wrong(self):
        self.model.write_text("w 690\nscale []\n")
        (row,) = self.rows("--model MODEL --bucketing sharded --wire bf16 --steps 1")
        self.assertTrue(2**-11 < row["error"] < 2**-8, row)

    def test_a_sweep_of_a_model_names_its_fastest_bucket_size(self):
        rows = self.rows("--model MODEL --sweep")
        self.assertEqual([row["bucket_bytes"] >> 10 for row in rows], [256, 512, 25 << 10])
        fastest = min(rows, key=lambda row: row["seconds"]["median"])
        self.assertEqual([row for row in rows if row["best"]], [fastest])
        name = {256: "256KiB", 512: "512KiB", 25 << 10: "25MiB"}[fastest["bucket_bytes"] >> 10]
        self.assertIn(f"Best: --bucket {name}, ", self.done.stdout)

    def test_a_sweep_of_sizes_runs_from_a_kibibyte_to_a_gibibyte(self):
        listing = self.start("--sweep --benchmark_list_tests")
        sizes = [int(line.split("/")[0]) for line in listing.stdout.splitlines()]
        self.assertEqual((listing.returncode, sizes), (0, [4**n for n in range(5, 16)]))

    def test_google_benchmark_chooses_the_rows_and_the_number_of_steps(self):
        flags = "--backend processes --sweep --benchmark_filter=^(1024|4096)/"
        program = [os.environ["GRADSYNC_PROGRAM"], "--json", self.json, *flags.split()]
        done = self.attempt([*program, "--benchmark_min_time=0.000001"])
        rows = json.loads(self.json.read_text())["rows"]
        self.assertEqual([(row["bytes"], row["steps"]) for row in rows], [(1024, 9), (4096, 9)])
        peak = max(rows, key=lambda row: row["algbw"])
        self.assertIn(f"Best bandwidth: {peak['bytes'] >> 10} KiB, ", done.stdout)

    def test_a_played_backward_pass_is_left_out_of_the_time(self):
        out = self.folder / "google.json"
        (row,) = self.rows(f"--model MODEL --backward 20 --steps 1 --benchmark_out={out}")
        whole = json.loads(out.read_text())["benchmarks"][0]["real_time"] / 1e6
        self.assertGreaterEqual(whole - row["seconds"]["median"], 0.0199)

    @unittest.skipUnless(os.environ.get("GRADSYNC_SIMULATED"), "needs the simulated runtime")
    def test_nccl_runs_every_way_in_on_the_simulated_runtime(self):
        self.model.write_text("a 30 50\nb 7\n")
        simulated = {"PROGRAM": "nccl", "GRADSYNC_SIM_FOLDER": str(self.folder)}
        rows = self.rows("--model MODEL --way all --dtype fp32,bf16 --steps 1", mpi=2, **simulated)
        self.assertEqual({(row["backend"], row["status"]) for row in rows}, {("nccl", "ok")})
        for row in rows:
            self.assertEqual(row["baseline"]["name"], "ncclAllReduce")
            self.assertLess(row["baseline"]["error"], 2**-23 if row["dtype"] == "fp32" else 2**-8)
        done = self.start("--sizes 1K", mpi=2, GRADSYNC_SIM_DEVICES="1", **simulated)
        self.assert_refused(done, "needs a GPU for each of this host's 2 ranks, and CUDA finds 1")


class OwnPolicies(Program):
    def test_the_example_puts_its_wires_and_backend_beside_the_defaults(self):
        rows = self.rows("--model MODEL --steps 1", mpi=2, PROGRAM="example")
        self.assertEqual(
            [(row["backend"], row["wire"], row["status"]) for row in rows],
            [(b, w, "ok") for b in ("shm", "mpi-native") for w in ("plain", "top-k", "powersgd")],
        )
        plain, top_k, power = (row["bytes_sent"] / (4 * ELEMENTS) for row in rows[:3])
        self.assertAlmostEqual(plain, 1, delta=0.01)
        self.assertAlmostEqual(top_k, 2 / 16, delta=0.01)  # a position for each value
        self.assertAlmostEqual(power, (4 * (300 + 250 + 129 + 33) + 130) / ELEMENTS, delta=0.005)
        self.assertEqual(rows[0]["baseline"]["name"], "MPI_Allreduce")
        self.assertLess(rows[0]["baseline"]["error"], 2**-23)

    def test_each_kind_of_policy_joins_its_flag(self):
        rows = self.rows("--model MODEL --wire plain,slow --steps 1", PROGRAM="faulty")
        kinds = {(row["precision"], row["wire"]) for row in rows}
        self.assertEqual(kinds, {("native", "plain"), ("native", "slow"), ("fp32-sums", None)})
        self.assertEqual(len(rows), 3 * 2 * 2)
        for row in rows:
            if row["bucketing"] == "by-layer":
                self.assertEqual((row["buckets"], row["bucket_bytes"]), (3, None))
            if row["wire"] == "slow":
                self.assertAlmostEqual(row["error"], 0.25, places=5)
                self.assertGreater(row["seconds"]["median"], 0.002)

    def test_a_wrong_backend_is_never_the_best_and_fails_the_run(self):
        flags = "--sizes 4K --wire plain --bucketing by-size --precision native --unused strict"
        shm, summing, alone = self.rows(flags, status=1, mpi=2, PROGRAM="faulty")
        self.assertEqual([shm["status"], summing["status"]], ["ok", "wrong"])
        self.assertEqual([shm["best"], summing["best"]], [True, False])
        self.assertTrue(math.isclose(summing["error"], 1, rel_tol=1e-6))
        self.assertIn("rank 0 of 1 on the benchmark's rank 0 of 2", alone["reason"])
        self.assertIn("WRONG", self.done.stdout)
        self.assertEqual(self.done.stderr.count("/summing/"), 1)

    def test_a_failure_on_one_rank_ends_the_run_and_keeps_the_finished_rows(self):
        flags = "--sizes 4K --wire plain,throwing --bucketing by-size --precision native"
        rows = self.rows(f"{flags} --unused strict", status=1, PROGRAM="faulty")
        self.assertIn("the cable is cut", self.done.stderr)
        self.assertEqual(
            ([row["wire"] for row in rows], self.table["complete"]), (["plain"], False)
        )

    def test_a_pair_that_the_reducer_refuses_is_a_row_with_its_reason(self):
        flags = "--sizes 4K --wire plain,powersgd --bucketing sharded"
        plain, power = self.rows(flags, PROGRAM="example")
        self.assertEqual([plain["status"], power["status"]], ["ok", "refused"])
        self.assertIn("powersgd", power["reason"])

    def test_a_name_must_be_new_and_plain(self):
        for name, words in (("bf16", "already has 'bf16'"), ("a,b", "cannot be a value of --wire")):
            done = self.start("", PROGRAM="faulty", WIRE_NAME=name)
            self.assertEqual(done.returncode, 3)
            self.assertIn(words, done.stderr)


class Input(Program):
    def read(self, text):
        self.model.write_bytes(text.encode())
        (row,) = self.rows("--model MODEL --steps 1 --bucket 16K")
        return row["tensors"], row["elements"], row["buckets"], row["error"]

    def test_a_file_as_people_save_or_type_it_reads_as_a_clean_one(self):
        clean = self.read(CLEAN)
        self.assertEqual(clean[:2], (4, ELEMENTS))
        for text in (
            "\ufeff# gradsync-model 1\r\n" + CLEAN.replace("\n", "\r\n"),
            "\ufeff" + CLEAN.replace("\n", "\r").rstrip(),
            "\n \t\n  # note\n" + CLEAN.replace(" ", " \t").replace("\n", "\t# 7\n\n  "),
            CLEAN.replace(" ", "\u00a0"),
            "a [300,250]\nb (129, 3,11)\nc (129, )\nd [ ]\n",
            '"a \\"#1" torch.Size([300, 250])\n"0" 129x3 x 11\né (129,)\nscale ()\n',
        ):
            with self.subTest(text):
                self.assertEqual(self.read(text), clean)

    def test_a_bad_line_gets_its_number_and_cause(self):
        for line, words in (
            ("w 3 -4", "'-4' is not an extent of 'w'"),
            ("w 3.5", "'3.5' is not an extent"),
            ("w 50,257 768", "'50,257' is not an extent"),
            ("w 1 024", "'024' is not an extent"),
            ("w [50,257, 768]", "'50,257, 768' may have a thousands separator"),
            ("w (768, 50,257)", "'768, 50,257' may have a thousands separator"),
            ("w [3, , 4]", "the shape of 'w' has a comma with no extent before it"),
            ("w [3, 4", "'[3,' is not an extent"),
            ("w,3 4", "'w,3' has a comma"),
            ("w # 3", "'w' has no shape"),
            ("768 768", "it begins with the number 768"),
            ('"w 3', "the name has no closing quote"),
            ("first 2", "'first' is on line 1 too"),
            ("w 99999999999999999999", "the extent '99999999999999999999' is too large"),
            ("w 4294967296 4294967296", "the model is past the limit"),
            ("w" + " 1" * 65, "the shape is past the limit of 64"),
            ("w" * 5000 + " 1", "the name is longer than the limit"),
            ("# gradsync-model 2", "the format has version 2"),
        ):
            with self.subTest(line[:30]):
                self.model.write_bytes(f"first 1\r\n\r\n{line}\r\n".encode())
                self.assert_refused(self.start("--model MODEL"), f"line 3: {words}")

    def test_a_refusal_leaves_an_earlier_table_as_it_was(self):
        self.json.write_text("earlier")
        for contents, words in (
            (b"w 4000000 4000000\n", "58.2 TiB of gradients need about 349 TiB of memory for 2"),
            (b"# nothing\nw 0\n", "has no parameter with any elements"),
            (CLEAN.encode("utf-16"), "has zero bytes, as UTF-16"),
        ):
            self.model.write_bytes(contents)
            self.assert_refused(self.start("--model MODEL"), words)
        self.assertEqual(self.json.read_text(), "earlier")

    def test_a_run_that_times_nothing_leaves_no_empty_json(self):
        self.assert_refused(self.start("--sizes 1K --benchmark_filter=none"), "no row was timed")
        self.assertFalse(self.json.exists())

    def test_a_bad_flag_is_refused_by_name(self):
        for flags, words in (
            ("--wire int4", "--wire has no 'int4'. It has plain, bf16, fp16, int8."),
            ("--bucket 25", "such as 16K or 25M, not '25'"),
            ("--ranks 0", "--ranks needs a whole number"),
            ("--backward -1", "--backward needs milliseconds"),
            ("--sizes", "--sizes needs a value"),
            ("--fast", "unknown argument '--fast'"),
            ("--benchmark_fast", "Google Benchmark has no flag '--benchmark_fast'"),
            ("--sizes 1K --benchmark_time_unit=h", "a value that Google Benchmark does not take"),
            ("--sizes 1K --benchmark_format=json", "Use --json FILE"),
            ("--sizes 1K --benchmark_filter=none", "no row was timed"),
            ("--model MODEL --sizes 1K", "and not both"),
            ("--model MODEL --json MODEL", "--json names the model file"),
            (f"--model {self.folder}", "Is a directory"),
            (f"--sizes 1K --json {self.folder}/no/file", "cannot write"),
            ("--backend threads,shm", "needs a run of its own"),
        ):
            with self.subTest(flags):
                self.assert_refused(self.start(flags), words)
        self.assert_refused(self.start("--ranks 3", mpi=2), "--ranks is 3, but MPI has 2")

    def test_a_path_stays_text_in_the_json(self):
        self.model = self.model.rename(self.folder / 'a"\\\n<é>.txt')
        self.rows("--model MODEL --steps 1")
        self.assertEqual(self.table["model"], str(self.model))

    def test_the_script_refuses_before_it_builds(self):
        build = self.folder / "build"
        for flags, words in (
            ("--fast", "unknown argument '--fast'"),
            ("--sweep --fast", "unknown argument '--fast'"),
            ("--only nothing", "there is no group 'nothing'"),
            ("--only step --sweep", "goes with --json alone"),
            ("--model absent", "cannot read the model file 'absent'"),
            ("--model=gpt2 --ranks=two", "from 1 to 1024, not 'two'"),
            ("--sweep --wire", "--wire needs a value"),
            ("--sweep --plot a.bmp", "ends in .png, .svg or .pdf"),
            ("--sweep --plot a.png --benchmark_list_tests", "times nothing to --plot"),
            ("--sweep --program absent.cpp", "is no .cpp or .cu file"),
        ):
            with self.subTest(flags):
                command = [ROOT / "bench/run.sh", *flags.split()]
                self.assert_refused(self.attempt(command, GRADSYNC_BUILD_DIR=str(build)), words)
        self.assertFalse(build.exists())


class Launch(Program):
    def launched(self, flags, **environment):
        """What the script gives mpirun. The tools that install and build do nothing."""
        tools = self.folder / "tools"
        tools.mkdir(exist_ok=True)
        for name, body in (
            ("dpkg-query", "echo ok installed"),
            ("cmake", ""),
            ("mpirun", 'echo "yield=$OMPI_MCA_mpi_yield_when_idle $*"'),
        ):
            (tools / name).write_text(f"#!/bin/sh\n{body}\n")
            (tools / name).chmod(0o755)
        command = ["env", "-C", self.folder, ROOT / "bench/run.sh", "--backend=shm", *flags.split()]
        done = self.attempt(command, PATH=f"{tools}:{os.environ['PATH']}", **environment)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_the_settings_of_openmp_do_not_change_how_ranks_are_bound(self):
        settings = {"OMP_NUM_THREADS": "1"}, {"OMP_NUM_THREADS": "999"}, {"OMP_THREAD_LIMIT": "1"}
        self.assertEqual(len({self.launched("--sizes 1K", **one) for one in settings}), 1)

    def test_a_folder_does_not_hide_a_built_in_model_but_a_file_does(self):
        (self.folder / "gpt2").mkdir()
        self.assertIn("gradient_sets/gpt2.txt", self.launched("--model gpt2"))
        self.model.rename(self.folder / "resnet50")
        self.assertIn("--model resnet50", self.launched("--model resnet50"))


@unittest.skipUnless(importlib.util.find_spec("matplotlib"), "needs matplotlib")
class Plot(Program):
    SCRIPT = str(ROOT / "bench/plot_table.py")

    def test_many_curves_differ_and_their_legend_covers_none(self):
        self.rows("--sizes 1K,2K --wire all --way all --steps 1")
        figure = runpy.run_path(self.SCRIPT)["draw"](self.table)
        figure.savefig(self.folder / "table.png")
        (axes,) = figure.axes
        solid = [line for line in axes.lines if line.get_linestyle() == "-"]
        self.assertEqual(len({(line.get_color(), line.get_marker()) for line in solid}), 16)
        legend = axes.get_legend().get_window_extent()
        self.assertFalse(legend.overlaps(axes.get_window_extent()))
        self.assertTrue(figure.bbox.contains(legend.x1, legend.y0))

    def test_a_table_that_lacks_a_key_is_refused(self):
        self.json.write_text('{"format": "gradsync-benchmark", "version": 1}')
        done = self.attempt([sys.executable, self.SCRIPT, self.json, self.folder / "table.png"])
        self.assert_refused(done, "a key is missing or wrong: 'rows'")


class Race(Program):
    def test_each_run_takes_its_fastest_mpi_and_the_steps_beside_it(self):
        times = self.folder / "times.txt"
        times.write_text(
            "1 openmpi 16 16 9 1 1\n1 mpich 16 16 6 3 12\n"
            "2 openmpi 16 16 10 20 5\n2 mpich 16 16 11 1 1\n"
        )
        done = self.attempt(["awk", "-f", ROOT / "bench/race/ranges.awk", times])
        last = " ".join(done.stdout.splitlines()[-1].split())
        self.assertEqual(last, "16 KiB 0.50 to 2.00 0.50 to 2.00 6.0 to 10.0 mpich, openmpi")


if __name__ == "__main__":
    unittest.main()

"""The example trainer, from its command line.

TRAIN_THREADS and its like name each backend's program, and BYTE_COUNTER the PMPI shim.
"""

import collections
import functools
import json
import math
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, timeout=400, check=False, **options)


def threads(*flags, **options):
    return run(os.environ["TRAIN_THREADS"], *flags, **options)


def results(process):
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout.splitlines()[-1])
    assert found["replicas_identical"] is True
    return found


@functools.cache
def on_threads(*flags):
    return results(threads("--json", *flags))


def entropy(data):
    shares = [count / len(data) for count in collections.Counter(data).values()]
    return -sum(share * math.log(share) for share in shares)


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def file(self, content, name="text"):
        (self.folder / name).write_bytes(content)
        return self.folder / name

    def assert_same_loss(self, found, expected, share=1e-5):
        self.assertAlmostEqual(found["last_loss"] / expected["last_loss"], 1, delta=share)

    def assert_refused(self, process, cause):
        self.assertEqual(process.returncode, 2)
        self.assertEqual(process.stderr.decode().count(cause), 1, process.stderr)
        self.assertEqual(process.stdout, b"")

    def assert_traced(self, path, ranks):
        events = json.loads(path.read_text())["traceEvents"]
        counts = collections.Counter((event["pid"], event["name"]) for event in events)
        for rank in range(ranks):
            for name in ("forward", "backward", "optimizer", "finish", "bucket 0"):
                self.assertEqual(counts[rank, name], 10, (rank, name))
            self.assertEqual(counts[rank, "embedding"], 20)


class Learning(Case):
    def test_the_loss_falls_far_below_the_entropy_of_the_bytes(self):
        found = on_threads()
        bound = entropy((ROOT / "LICENSE").read_bytes())
        self.assertAlmostEqual(found["byte_entropy"], bound, places=6)
        self.assertAlmostEqual(found["first_loss"], math.log(256), delta=0.2)
        self.assertLess(found["last_loss"], 0.6 * bound)
        self.assertGreater(found["late"], 0)
        self.assertGreater(found["unused"], found["steps"])

    def test_the_number_of_ranks_does_not_change_the_loss(self):
        for ranks in "1347":  # 7 does not divide the batch
            found = on_threads("--ranks", ranks)
            self.assertEqual(found["ranks"], int(ranks))
            self.assert_same_loss(found, on_threads())

    def test_a_rank_may_have_a_single_example(self):
        found = on_threads("--steps=3", "--batch=65", "--ranks=64")
        self.assert_same_loss(found, on_threads("--steps=3", "--batch=65"))
        self.assertNotAlmostEqual(found["last_loss"], on_threads("--steps=3")["last_loss"], 3)

    def test_sharding_does_not_change_the_loss(self):
        found = on_threads("--sharded")
        self.assert_same_loss(found, on_threads())
        self.assertLess(found["bytes_sent"], 0.7 * on_threads()["bytes_sent"])

    def test_narrow_types_change_the_loss_a_little(self):
        for flags in ("--main-grad", "--wire bf16", "--wire int8"):
            found = on_threads(*flags.split())
            self.assertNotEqual(found["last_loss"], on_threads()["last_loss"])
            self.assert_same_loss(found, on_threads(), 0.002)


class Input(Case):
    def test_all_flags_work_together_and_the_trace_has_every_rank(self):
        trace = self.folder / "trace.json"
        flags = ["--steps=10", "--ranks=3", "--main-grad", "--wire=int8", "--sharded", "--json"]
        found = results(threads(*flags, "--trace", trace))
        self.assert_same_loss(found, on_threads("--steps=10"), 0.01)
        self.assert_traced(trace, 3)

    def test_any_bytes_train_and_no_control_character_is_printed(self):
        for content in (b"x", b"\x1b[2J\x07\r\x00\xc2\x9b\xff" * 9, bytes(range(256))):
            text = self.file(content, "-a 'b' \"c\" $(d) %s\x1b\n.txt")
            process = threads(
                "--steps=12", "--json", "--text", text, env={**os.environ, "LC_ALL": "C.UTF-8"}
            )
            found = results(process)
            self.assertLess(found["last_loss"], found["first_loss"])
            self.assertNotRegex(process.stdout.decode(), r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")

    def test_results_that_cannot_be_written_are_a_failure(self):
        process = run("sh", "-c", '"$0" --steps=1 --json >/dev/full', os.environ["TRAIN_THREADS"])
        self.assertEqual(process.returncode, 1)
        self.assertIn(b"could not be written", process.stderr)

    def test_a_pipe_is_read_like_a_file(self):
        text = (ROOT / "LICENSE").read_bytes()
        found = results(threads("--steps=10", "--json", "--text=/dev/stdin", input=text))
        self.assert_same_loss(found, on_threads("--steps=10"))

    def test_a_huge_file_is_cut_with_a_notice(self):
        text = self.file(b"")
        os.truncate(text, 1 << 40)
        process = threads("--steps=1", "--text", text)
        self.assertEqual(process.returncode, 0)
        self.assertIn(b"Only the first 64 MiB", process.stdout)

    def test_bad_flags_and_files_are_refused_with_the_cause(self):
        text = self.file(b"keep me")
        for cause, *flags in (
            ("is empty", "--text", self.file(b"", "empty")),
            ("Is a directory", "--text", self.folder),
            ("No such file", "--text", self.folder / "missing"),
            ("cannot write the trace", "--trace", self.folder),
            ("cannot write the trace", "--trace", self.folder / "missing" / "trace.json"),
            ("would overwrite the text", "--text", text, "--trace", f"{self.folder}/./text"),
            ("--text needs a value", "--text"),
            ("--trace needs a value", "--trace", "--json"),
            ("from 1 to 64, not '0'", "--ranks", "0"),
            ("from 1 to 64, not '65'", "--ranks=65"),
            ("from 64 to 65536, not '63'", "--batch=63"),
            ("not '1e3'", "--steps", "1e3"),
            ("not '99999999999'", "--steps", "99999999999"),
            ("fp32, bf16 or int8", "--wire", "fp16"),
            ("threads, processes, gloo, mpi or nccl", "--backend", "ucx"),
            ("needs --backend mpi", "--no-shared-memory"),
            ("'--json=no' is not a flag", "--json=no"),
        ):
            with self.subTest(cause):
                self.assert_refused(threads(*flags), cause)
        self.assertEqual(text.read_bytes(), b"keep me")


class Processes(Case):
    def train(self, *flags, **options):
        return run(os.environ["TRAIN_PROCESSES"], "--steps=10", "--json", *flags, **options)

    def test_they_reach_the_loss_of_one_rank_and_write_one_trace(self):
        trace = self.folder / "trace.json"
        text = (ROOT / "LICENSE").read_bytes()
        for flags in (["--ranks=4"], ["--ranks=3", "--sharded", "--trace", trace]):
            found = results(self.train("--text=/dev/stdin", *flags, input=text))
            self.assert_same_loss(found, on_threads("--steps=10", "--ranks=1"))
        self.assert_traced(trace, 3)

    def test_a_mistake_is_reported_once_and_lost_output_is_a_failure(self):
        self.assert_refused(self.train("--text", self.folder / "missing"), "No such file")
        process = run("sh", "-c", '"$0" --steps=1 >/dev/full', os.environ["TRAIN_PROCESSES"])
        self.assertEqual(process.returncode, 1)
        self.assertIn(b"could not be written", process.stderr)


class Gloo(Case):
    def train(self, *flags, launcher=(), **variables):
        command = (*launcher, os.environ["TRAIN_GLOO"], "--steps=10", "--json", *flags)
        return run(*command, env={**os.environ, "TMPDIR": str(self.folder), **variables})

    def assert_learns_like_one_rank(self, process, ranks):
        if process.returncode == 77:
            self.skipTest(process.stdout)
        self.assertEqual(results(process)["ranks"], ranks)
        self.assert_same_loss(results(process), on_threads("--steps=10", "--ranks=1"))

    def test_it_starts_its_own_ranks_and_leaves_no_file(self):
        for flags in ([], ["--no-shared-memory", "--sharded"]):
            self.assert_learns_like_one_rank(self.train("--ranks=3", *flags), 3)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_missing_variable_is_named(self):
        process = self.train(RANK="0")
        self.assertEqual(process.returncode, 1)
        self.assertIn(b"but WORLD_SIZE is not", process.stderr)

    @unittest.skipUnless(shutil.which("torchrun"), "needs torchrun")
    def test_under_torchrun(self):
        meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
        launcher = ("torchrun", *meeting, "--nproc-per-node=2", "--no-python")
        self.assert_learns_like_one_rank(self.train(launcher=launcher), 2)

    @unittest.skipUnless(shutil.which("ompi_info"), "needs Open MPI")
    def test_under_mpirun(self):
        trace = self.folder / "trace.json"
        launcher = (ROOT / "tests/support/mpirun.sh", "3")
        self.assert_learns_like_one_rank(self.train("--trace", trace, launcher=launcher), 3)
        self.assert_traced(trace, 3)

    @unittest.skipUnless(shutil.which("ompi_info"), "needs Open MPI")
    def test_on_two_hosts(self):
        launcher = (ROOT / "tests/support/two_hosts.sh", "1gbit", "5")
        folder = {"GRADSYNC_RENDEZVOUS_DIR": str(self.folder / "meet")}
        process = self.train(launcher=launcher, GLOO_SOCKET_IFNAME="data", **folder)
        self.assert_learns_like_one_rank(process, 5)
        process = self.train(launcher=launcher, GLOO_SOCKET_IFNAME="", **folder)
        self.assertIn(b"Set GLOO_SOCKET_IFNAME", process.stderr)


class Mpi(Case):
    def train(self, ranks, *flags, prefix=()):
        launcher = ROOT / "tests/support/mpirun.sh"
        return results(
            run(launcher, str(ranks), *prefix, os.environ["TRAIN_MPI"], "--json", *flags)
        )

    def test_processes_learn_what_threads_learn(self):
        for ranks, *flags in ((1,), (2,), (3, "--sharded"), (4,)):
            self.assert_same_loss(self.train(ranks, *flags), on_threads())

    def test_narrow_wires_give_mpi_fewer_bytes(self):
        sent = {}
        for wire in ("fp32", "bf16", "int8"):
            counts = self.folder / wire
            shim = ("env", f"LD_PRELOAD={os.environ['BYTE_COUNTER']}", f"BYTES_SENT_FILE={counts}")
            found = self.train(2, "--no-shared-memory", "--wire", wire, prefix=shim)
            self.assert_same_loss(found, on_threads(), 0.002)
            sent[wire] = sum(map(int, counts.read_text().split()))
            self.assertAlmostEqual(sent[wire] / (2 * found["bytes_sent"]), 1, delta=0.03)
        print({wire: count / sent["fp32"] for wire, count in sent.items()})
        self.assertLessEqual(sent["bf16"], 0.51 * sent["fp32"])
        self.assertLessEqual(sent["int8"], 0.28 * sent["fp32"])


class SimulatedNccl(Case):
    def test_threads_learn_what_the_host_learns(self):
        for flags, share in (("", 1e-5), ("--sharded --main-grad --wire int8", 0.01)):
            process = run(os.environ["TRAIN_NCCL"], "--steps=10", "--json", *flags.split())
            self.assert_same_loss(results(process), on_threads("--steps=10"), share)

    def test_processes_learn_the_same_and_write_one_trace(self):
        trace = self.folder / "trace.json"
        launch = (ROOT / "tests/gpu/launch.sh", "3", os.environ["TRAIN_NCCL"])
        found = results(run(*launch, "--steps=10", "--json", "--trace", trace))
        self.assert_same_loss(found, on_threads("--steps=10"))
        self.assert_traced(trace, 3)

    def test_more_threads_than_gpus_are_refused(self):
        self.assert_refused(run(os.environ["TRAIN_NCCL"], "--ranks=9"), "one GPU for each rank")


class Script(Case):
    def script(self, *flags):
        return run(ROOT / "examples/run.sh", *flags, cwd=self.folder)

    def test_it_builds_and_trains_from_any_folder(self):
        self.file(b"some words " * 9, "my text")
        found = results(self.script("--text", "my text", "--steps", "30", "--json"))
        self.assertLess(found["last_loss"], found["byte_entropy"])
        self.assert_refused(self.script("--backend", "ucx"), "gloo, mpi or nccl")
        found = results(self.script("--backend", "processes", "--ranks=3", "--steps=3", "--json"))
        self.assertEqual(found["ranks"], 3)

    @unittest.skipUnless("TRAIN_MPI" in os.environ, "needs MPI")
    def test_it_starts_mpirun_and_reports_a_mistake_once(self):
        self.file(b"some words " * 9, ":")
        flags = ("--backend", "mpi", "--ranks", "5", "--steps", "10", "--json")
        self.assertEqual(results(self.script(*flags, "--text", ":", "--trace", "-h"))["ranks"], 5)
        self.assert_traced(self.folder / "-h", 5)
        self.assert_refused(self.script(*flags, "--text", "missing"), "No such file")
        self.assert_refused(self.script("--backend=mpi", "--ranks=x"), "whole number")

    @unittest.skipIf(shutil.which("nvidia-smi"), "there may be a GPU")
    def test_it_says_what_nccl_lacks(self):
        process = self.script("--backend", "nccl")
        self.assertEqual(process.returncode, 1)
        self.assertRegex(process.stderr.decode(), "needs (a GPU|the CUDA Toolkit)")


if __name__ == "__main__":
    unittest.main()

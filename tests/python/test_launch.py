"""The launcher, the store, and each recipe of the manual with a kill and a return."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ranks import PATIENCE

EXAMPLES = Path(__file__).parents[2] / "examples"
SURVIVE = EXAMPLES / "python" / "survive.py"
LAUNCH = [sys.executable, "-m", "gradsync.launch"]
STORE = [sys.executable, "-m", "gradsync.store"]
# It runs the command once for each node, and fails if one of them does.
SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
for ((node = 0; node < SLURM_JOB_NUM_NODES; ++node)); do
  SLURM_NODEID=$node GRADSYNC_HOST=node$node "$@" &
  tasks+=($!)
done
for task in "${tasks[@]}"; do wait "$task" || status=$?; done
exit "${status:-0}"
"""


@pytest.fixture(scope="module", autouse=True)
def _quick_imports(tmp_path_factory):
    """Most of the time here goes to importing PyTorch, and most of that can be saved."""
    folder = tmp_path_factory.mktemp("site")
    no_collections = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)"
    (folder / "sitecustomize.py").write_text(no_collections)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        if sys.pycache_prefix:
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@contextlib.contextmanager
def started(*command, cwd=None, **variables):
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
        **variables,
    }
    with subprocess.Popen(
        command,
        cwd=cwd,
        env={name: value for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def ended(process, status=0):
    """Its output and its errors. The pipes close only when all its descendants have ended."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, output + errors
    return output, errors


def shell_workers(script):
    return ["--no-python", "sh", "-c", script]


def wait_until(condition):
    limit = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_loopback_only(address):
    host, port = address.split(":")
    socket.create_connection((host, int(port))).close()
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()]
    port = f":{int(port):04X}"
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(port)]
    assert listening == [f"{socket.htonl(0x7F000001):08X}{port}"]


def assert_killed_and_back(output, world, returned):
    assert "rank 1: killed at step 20" in output
    back = dict(re.findall(r"rank (\d): back at step (\d+)", output))
    assert sorted(map(int, back)) == returned, output
    assert all(int(step) > 20 for step in back.values()), "the job began again"
    ends = re.findall(rf"rank (\d): loss (\S+); all {world} replicas are equal \((\w+)\)", output)
    assert sorted(int(rank) for rank, _, _ in ends) == list(range(world)), output
    assert len({digest for _, _, digest in ends}) == 1
    assert all(float(loss) < 4 for _, loss, _ in ends)  # it starts at 16


@pytest.fixture(scope="module")
def store(_quick_imports):
    with started(*STORE) as process:
        yield process.stdout.readline().strip()


@pytest.fixture
def launch(store, tmp_path):
    """With another's store the launcher of one host needs no PyTorch, and starts at once."""
    return lambda *arguments: started(*LAUNCH, f"--store={store}", *arguments, cwd=tmp_path)


def test_one_host_loses_a_rank_and_gets_it_back():
    with started(sys.executable, SURVIVE, GLOO_SOCKET_IFNAME=None) as job:
        output, errors = ended(job)
    assert_killed_and_back(output, 3, [1])
    assert "rank 0: the members are [0, 2], and I have 600 rows" in output
    assert re.findall(r"rank (\d) was ended by signal 9 .* Restart 1 of 3", errors) == ["1"]


def test_a_torchrun_for_each_host_restarts_only_its_own_ranks(store):
    def host(number):
        recipe = [EXAMPLES / "restarts" / "torchrun_host.sh", "2", number, "2", SURVIVE]
        return started(*recipe, GRADSYNC_STORE=store, GRADSYNC_HOST=f"host{number}")

    with host("0") as first, host("1") as second:
        assert_killed_and_back(ended(first)[0] + ended(second)[0], 4, [0, 1])


def test_the_slurm_script_gets_a_rank_back_under_a_stand_in_for_srun(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    with started(
        *[EXAMPLES / "restarts" / "slurm_job.sh", "1", SURVIVE],
        PATH=f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        SLURM_JOB_NUM_NODES="2",
        STORE_HOST="127.0.0.1",
    ) as job:
        assert_killed_and_back(ended(job)[0], 2, [1])


def test_a_job_on_one_host_gets_its_variables_and_listens_on_loopback_only(tmp_path):
    script = (
        "echo $GRADSYNC_STORE $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GLOO_SOCKET_IFNAME;"
        "until [ -e go ]; do sleep 0.02; done"
    )
    command = [*LAUNCH, "--standalone", "--nproc_per_node", "2", *shell_workers(script)]
    with started(*command, cwd=tmp_path, GLOO_SOCKET_IFNAME=None) as job:
        lines = sorted(job.stdout.readline().strip() for _ in range(2))
        address = lines[0].split()[0]
        assert lines == [f"{address} {rank} {rank} 2 2 lo" for rank in range(2)]
        assert_loopback_only(address)
        (tmp_path / "go").touch()
        ended(job)


def test_the_store_listens_only_where_it_is_told_and_names_a_port_in_use(store):
    assert_loopback_only(store)
    with started(*STORE, store) as second:
        assert f"cannot listen on {store}" in ended(second, 1)[1]


def test_restarts_are_bounded_and_the_first_failure_is_the_status(launch):
    script = "echo $TORCHELASTIC_RESTART_COUNT; exit $((7 + TORCHELASTIC_RESTART_COUNT))"
    with launch("--max-restarts=2", *shell_workers(script)) as job:
        output, errors = ended(job, 7)
    assert output.split() == ["0", "1", "2"]
    assert "rank 0 exited with status 9. It has no restart left" in errors


def test_a_restart_that_comes_too_late_is_no_failure_and_is_the_last(launch):
    script = """
      echo $RANK.$TORCHELASTIC_RESTART_COUNT
      case $RANK.$TORCHELASTIC_RESTART_COUNT in
        0.0) echo $$ >pid; until [ -e back ]; do sleep 0.02; done ;;
        1.0) until [ -s pid ]; do sleep 0.02; done; kill -9 $$ ;;
        *) touch back; while [ -e /proc/$(cat pid) ]; do sleep 0.02; done; exit 1 ;;
      esac"""
    with launch("--nproc-per-node=2", *shell_workers(script)) as job:
        output, errors = ended(job)
    assert sorted(output.split()) == ["0.0", "1.0", "1.1"]
    assert "rank 1 exited with status 1. The job has finished" in errors


def test_a_host_learns_that_the_job_finished_elsewhere_but_not_from_an_earlier_job(launch):
    def host(number, script):
        options = ["--nnodes=2", f"--node-rank={number}", "--max-restarts=0"]
        return launch(*options, *shell_workers(f"echo $RANK of $WORLD_SIZE; {script}"))

    late = "touch up; until [ -e go ]; do sleep 0.02; done; exit 1"
    with host(0, "until [ -e up ]; do sleep 0.02; done") as first, host(1, late) as second:
        assert ended(first)[0] == "0 of 2\n"
        Path(f"/proc/{second.pid}/cwd/go").touch()
        assert ended(second)[0] == "1 of 2\n"
    with host(1, "exit 5") as next_job:
        ended(next_job, 5)


def test_a_rank_that_hangs_after_the_finish_is_killed_at_the_exit_timeout(launch):
    script = "[ $RANK = 0 ] || kill -STOP $$"
    with launch("--nproc-per-node=2", "--exit-timeout=0.2", *shell_workers(script)) as job:
        assert "rank 1 has outlasted --exit-timeout" in ended(job)[1]


def test_the_children_of_a_dead_worker_are_killed(launch):
    with launch("--max-restarts=0", *shell_workers("sleep 1000 & echo $!; kill -9 $$")) as job:
        child = int(ended(job, 128 + signal.SIGKILL)[0])
    wait_until(lambda: not is_running(child))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_worker_and_restarts_none(launch, number):
    script = f"trap 'echo saved; exit 1' {int(number)}; echo up; while :; do sleep 0.02; done"
    before = signal.signal(number, signal.SIG_DFL)  # a shell's background jobs ignore SIGINT
    with launch("--nproc-per-node=2", *shell_workers(script)) as job:
        signal.signal(number, before)
        assert [job.stdout.readline() for _ in range(2)] == ["up\n"] * 2
        job.send_signal(number)
        assert ended(job, 128 + number)[0] == "saved\n" * 2


def test_a_second_signal_kills_the_workers_at_once(launch):
    script = "trap 'echo refused' TERM; echo up; while :; do sleep 0.02; done"
    with launch(*shell_workers(script)) as job:
        for line in ("up\n", "refused\n"):
            assert job.stdout.readline() == line
            job.terminate()
        assert job.wait(20) == 128 + signal.SIGTERM  # the grace is longer
        ended(job, 128 + signal.SIGTERM)


def test_the_workers_die_with_a_killed_launcher(launch):
    with launch(*shell_workers("echo $$; exec sleep 1000")) as job:
        worker = int(job.stdout.readline())
        job.kill()
        wait_until(lambda: not is_running(worker))


def test_with_no_gpu_auto_starts_a_rank_for_each_core(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cores = len(os.sched_getaffinity(0))
    with launch("--nproc-per-node=auto", *shell_workers("echo $WORLD_SIZE")) as job:
        assert ended(job)[0] == f"{cores}\n" * cores


def test_a_module_gets_the_options_that_follow_it(launch, tmp_path):
    (tmp_path / "show.py").write_text("import sys; print(sys.argv[1:])")
    with launch("-m", "show", "--nnodes=5", "-m", "a b") as job:
        assert ended(job)[0] == "['--nnodes=5', '-m', 'a b']\n"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--nnodes=2", SURVIVE], 2, "several hosts need --store"),
        (["--nproc-per-node=0", SURVIVE], 2, "'0' is no whole number of at least 1"),
        (["--nnodes=1:4", SURVIVE], 2, "min_ranks is the lower limit"),
        (["--master_port", "29500", SURVIVE], 2, "pass --store HOST:PORT"),
        (["--rdzv-endpoint=127.0.0.1:0", SURVIVE], 2, "pass --store HOST:PORT"),
        (["--store=tcp://127.0.0.1:1", SURVIVE], 2, "is not HOST:PORT"),
        (["--exit-timeout=nan", SURVIVE], 2, "--exit-timeout must be at least 0"),
        (["--store=29400", SURVIVE], 2, "'29400' is not HOST:PORT"),
        (["gone.py"], 2, "there is no script gone.py"),
        (["--store={store}", "--no-python", "./gone"], 1, "cannot start ./gone"),
    ],
)
def test_a_bad_command_line_is_refused_by_name(store, arguments, status, words):
    with started(*LAUNCH, *(str(one).format(store=store) for one in arguments)) as job:
        assert words in ended(job, status)[1]

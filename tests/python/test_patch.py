"""`gradsync.patch()` and `python -m gradsync`, on code that was written for PyTorch's DDP."""

import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import gradsync
import gradsync.torch
import pytest
import torch
from ranks import Net, linear, loss, mlp, on_ranks, reentrant
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel as DDP

WRAPPERS = {"ddp": DDP}


class Delegating(DDP):
    def __init__(self, module, note):
        super().__init__(module, find_unused_parameters=False)
        self.note = note

    def _run_ddp_forward(self, *inputs):
        self.note = "ran"
        return super()._run_ddp_forward(*inputs)


class OldStyle(DDP):
    def __init__(self, module):
        WRAPPERS["ddp"].__init__(self, module)

    def forward(self, x):
        return WRAPPERS["ddp"].forward(self, x)


class InUse(DDP):
    pass


def beyond_ddp():
    """A layer in two reentrant checkpoints, and one that is unused."""

    def forward(m, x):
        return reentrant(m.cell, reentrant(m.cell, m.stem(x)))

    return Net(forward, stem=linear(), cell=linear(), unused=linear())


def every_way_to_ddp_leads_to_gradsync(r):
    class Later(DDP):
        pass

    for wrap, kind in (
        (lambda m: nn.parallel.DistributedDataParallel(m, None, None, 0), DDP),
        (lambda m: nn.parallel.distributed.DistributedDataParallel(module=m), DDP),
        (DDP, nn.parallel.DistributedDataParallel),
        (WRAPPERS["ddp"], DDP),
        (lambda m: Delegating(m, note=""), Delegating),
        (OldStyle, OldStyle),
        (Later, Later),
    ):
        model = wrap(beyond_ddp())
        twin = copy.deepcopy(model.module)
        for step in range(2):
            r.step(model, twin, step)
        assert type(model) is kind and isinstance(model, DDP) and isinstance(model, WRAPPERS["ddp"])
        assert isinstance(model, Later) == (kind is Later)
        assert getattr(model, "note", "ran") == "ran"
        model.set_weight(2)  # the option has arrived


def replicate_runs_on_gradsync(r):
    module = beyond_ddp()
    twin = copy.deepcopy(module)
    replicate(module)
    for step in range(2):
        r.step(module, twin, step)
    for m in (module, twin):
        m.zero_grad()
    module.set_requires_gradient_sync(False)
    for m in (module, twin):
        loss(m(r.batch(5))).backward()
    torch.testing.assert_close(module.stem.weight.grad, twin.stem.weight.grad)
    module.set_requires_gradient_sync(True)
    for m in (module, twin):
        loss(m(r.batch(6))).backward()
    r.assert_reduced(module, twin)


def the_compiler_finds_the_running_wrapper(r):
    seen = []
    finder = torch._dynamo.convert_frame.DistributedDataParallel._get_active_ddp_module
    module = mlp()
    module.register_forward_hook(
        lambda *_: seen.extend([finder(), WRAPPERS["ddp"]._get_active_ddp_module()])
    )
    model = DDP(module)
    model(r.batch(0))
    assert seen == [model, model] and finder() is None


@on_ranks(2)
def test_patch_reaches_earlier_imports_subclasses_and_replicate(r):
    stock, in_use, saved = DDP(mlp()), InUse(mlp()), io.BytesIO()
    torch.save(stock, saved)
    gradsync.patch(weighted=True)
    every_way_to_ddp_leads_to_gradsync(r)
    replicate_runs_on_gradsync(r)
    the_compiler_finds_the_running_wrapper(r)

    assert isinstance(r.wrap(mlp()), DDP) and isinstance(stock, DDP)
    assert not isinstance(stock, gradsync.torch.DistributedDataParallel)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for model in (stock, in_use, loaded):
        r.step(model, copy.deepcopy(model.module), 0)
    assert loaded.report().step == 0
    with pytest.raises(gradsync.UsageError, match="InUse that was made before gradsync.patch"):
        InUse(mlp())
    with pytest.raises(gradsync.UsageError, match="main_grad=True"):
        gradsync.patch(main_grad=True)
    gradsync.patch(dedline=5)
    with pytest.raises(gradsync.UsageError, match="'dedline'"):
        DDP(mlp())


def python(folder, *arguments):
    paths = [str(folder / "site"), str(Path(gradsync.__file__).parents[1])]
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    return done.returncode, done.stdout, done.stderr


DESCRIBES_ITSELF = """
import sys
print(sys.argv, sys.path, sys.flags, sys.stdout.write_through, "torch" in sys.modules)
print(__name__, __file__, __spec__ and __spec__.name, sys.modules["sitecustomize"].OWN)
sys.exit(int(sys.argv[1]))
"""


def test_a_script_cannot_tell_that_gradsync_started_it(tmp_path):
    for name, text in {"job/main.py": DESCRIBES_ITSELF, "site/sitecustomize.py": "OWN = 1"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    for flags, launcher, rest, code in (
        (["-u"], ["-u", "-m", "gradsync"], ["job/main.py", "0", "--deadline=1", "-m"], 0),
        (["-uO"], ["-uOm", "gradsync", "--deadline=9"], ["-m", "job.main", "7"], 7),
        ([], ["-mgradsync"], ["job/main.py", "raises"], 1),
        ([], ["-m", "gradsync"], ["absent.py"], 2),
    ):
        direct = python(tmp_path, *flags, *rest)
        assert python(tmp_path, *launcher, *rest) == direct and direct[0] == code
    for wrong, words in (([], "name a script"), (["--deadline", "x.py"], "needs a value")):
        code, _, errors = python(tmp_path, "-m", "gradsync", *wrong)
        assert code == 2 and words in errors


STARTS_ITS_OWN_RANKS = """
import multiprocessing, os, subprocess, sys

def train(rank):
    if rank:
        from gradsync import PeerError  # so that gradsync is what imports torch
    import torch
    from torch.nn.parallel import DistributedDataParallel
    torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"),
                                         rank=rank, world_size=2)
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([rank + 1 / 512])).backward()
    os.write(1, f"{model.report().outcome} {model.module.weight.grad.item()},".encode())

if __name__ == "__main__" and sys.argv[1:]:
    train(0)
elif __name__ == "__main__":
    first = subprocess.Popen([sys.executable, __file__, "child"])
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].split(os.pathsep)[-1]
    second = multiprocessing.get_context("spawn").Process(target=train, args=(1,))
    second.start()
    second.join()
    sys.exit(first.wait() or second.exitcode)
"""


def test_child_processes_inherit_the_patch_and_its_options(tmp_path):
    (tmp_path / "job.py").write_text(STARTS_ITS_OWN_RANKS)
    options = ["--wire-dtype=bfloat16", "--deadline=60"]
    code, output, errors = python(tmp_path, "-m", "gradsync", *options, "job.py")
    assert code == 0, errors
    # Only a bf16 wire rounds 0.5 + 1/512 to this.
    assert output == "reduced 0.5," * 2

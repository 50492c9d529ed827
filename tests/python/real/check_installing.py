"""Each way to install the package gives one that trains. Each builds the extension once."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
TRAIN = """
import torch, gradsync.torch
model = gradsync.torch.DistributedDataParallel(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
print(gradsync.__file__, model.report().outcome)
"""


def python(*arguments, **variables):
    environment = {**os.environ, "GRADSYNC_CUDA": "0", **variables}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )


def pip(*arguments):
    done = python("-m", "pip", *arguments, "--no-build-isolation", "--no-deps", "--no-cache-dir")
    assert done.returncode == 0, done.stdout + done.stderr


def assert_trains(site):
    done = python("-c", TRAIN, PYTHONPATH=str(site))
    assert done.stdout.split() == [str(site / "gradsync" / "__init__.py"), "reduced"], done.stderr


def test_from_a_wheel_that_was_built_from_the_sdist(tmp_path):
    done = python(
        "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, ROOT / "examples/python"
    )
    assert done.returncode == 0, done.stderr
    pip("wheel", "-w", tmp_path, next(tmp_path.glob("*.tar.gz")))
    site = tmp_path / "site"
    pip("install", "--target", site, next(tmp_path.glob("*.whl")))
    assert_trains(site)

    (site / "gradsync" / "built_against.txt").write_text("2.10.0\n")
    assert "built against PyTorch 2.10.0" in python("-c", TRAIN, PYTHONPATH=str(site)).stderr


def test_with_the_old_setuptools_of_a_new_environment(tmp_path):
    tools, site = tmp_path / "tools", tmp_path / "site"
    pip("install", "--target", tools, "setuptools==65.5.0")
    flags = ("--no-build-isolation", "--no-deps", "--target", site, ROOT / "examples/python")
    done = python("-m", "pip", "install", *flags, PYTHONPATH=str(tools), CXXFLAGS="-O0")
    assert done.returncode == 0, done.stderr
    assert_trains(site)


def test_from_a_git_url(tmp_path):
    pip("install", "--target", tmp_path, f"git+file://{ROOT}#subdirectory=examples/python")
    assert_trains(tmp_path)

"""Builds the extension against the installed PyTorch.

GRADSYNC_CUDA=0 leaves CUDA out, and GRADSYNC_CUDA=1 insists on it. Otherwise it is built in if
PyTorch has CUDA, and nvcc of the same major version and NCCL's header are found. One of -O0 to -O3
in CXXFLAGS replaces -O2.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.sdist import sdist

try:
    import torch
    from torch.utils import cpp_extension
except ImportError:
    sys.exit("gradsync builds against PyTorch. Install that first, and pass --no-build-isolation.")

HERE = Path(__file__).resolve().parent
# A source distribution carries its own copy of the headers.
ROOT = HERE if (HERE / "include").is_dir() else HERE.parent.parent
HEADERS = ROOT / "include"


def version() -> str:
    text = (HEADERS / "gradsync" / "version.hpp").read_text()
    return ".".join(re.findall(r"VERSION_(?:MAJOR|MINOR|PATCH) (\d+)$", text, re.MULTILINE))


def optimisation() -> str:
    given = [word for word in os.environ.get("CXXFLAGS", "").split() if re.fullmatch(r"-O\d", word)]
    return given[-1] if given else "-O2"


def find_nccl() -> Path | None:
    """The copy that PyTorch loads comes first."""
    folders = [Path(torch.__file__).parent.parent / "nvidia" / "nccl"]
    roots = (os.environ.get("NCCL_ROOT"), cpp_extension.CUDA_HOME, "/usr")
    folders += [Path(root) for root in roots if root]
    return next((folder for folder in folders if (folder / "include" / "nccl.h").exists()), None)


def why_not_cuda() -> str | None:
    if torch.version.cuda is None:
        return "this PyTorch has no CUDA"
    nvcc = Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc")
    if not nvcc.is_file():
        return "nvcc was not found (set CUDA_HOME)"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    if f"release {torch.version.cuda.split('.')[0]}." not in banner:
        return f"{nvcc} is not of the major version of PyTorch's CUDA {torch.version.cuda}"
    return None if find_nccl() else "nccl.h was not found (set NCCL_ROOT)"


def extension() -> Extension:
    wanted = os.environ.get("GRADSYNC_CUDA")
    obstacle = "GRADSYNC_CUDA is 0" if wanted == "0" else why_not_cuda()
    if obstacle and wanted == "1":
        sys.exit(f"GRADSYNC_CUDA is 1, but {obstacle}.")
    flags = ["-std=c++20", optimisation(), "-g0", "-fvisibility=hidden"]
    headers = [*HEADERS.rglob("*.*"), *(HERE / "csrc").iterdir()]
    depends = [str(path) for path in (*headers, Path(torch.version.__file__))]
    made: Extension
    if obstacle:
        print(f"gradsync: building without CUDA, because {obstacle}.")
        made = cpp_extension.CppExtension(
            "gradsync._C",
            ["csrc/module.cpp"],
            include_dirs=[str(HEADERS)],
            depends=depends,
            extra_compile_args=flags,
        )
        return made
    if not torch.cuda.is_available():  # with no GPU to ask, the driver compiles the PTX for any
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "7.5+PTX")
    nccl = find_nccl() or Path()
    made = cpp_extension.CUDAExtension(
        "gradsync._C",
        ["csrc/module.cpp", "csrc/nccl.cu"],
        include_dirs=[str(HEADERS), *([] if nccl == Path("/usr") else [str(nccl / "include")])],
        library_dirs=[str(nccl / "lib")],
        extra_link_args=["-l:libnccl.so.2"],
        define_macros=[("GRADSYNC_WITH_CUDA", "1")],
        depends=depends,
        extra_compile_args={"cxx": flags, "nvcc": [*flags[:2], "-Xcompiler=-fvisibility=hidden"]},
    )
    return made


class Build(cpp_extension.BuildExtension):
    def run(self) -> None:
        stamp = Path(self.get_ext_fullpath("gradsync._C")).with_name("built_against.txt")
        # What an earlier build has left may be for another PyTorch, or other choices.
        facts = f"{torch.__version__}\n{self.extensions[0].sources}\n{optimisation()}\n"
        self.force = self.force or not stamp.exists() or stamp.read_text() != facts
        super().run()
        stamp.write_text(facts)


class SourceWithHeaders(sdist):
    def make_release_tree(self, base_dir: str | os.PathLike[str], files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        shutil.copytree(HEADERS, Path(base_dir, "include"), dirs_exist_ok=True)
        if not Path(base_dir, "LICENSE").exists():
            shutil.copy(ROOT / "LICENSE", base_dir)


if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    sys.exit(f"gradsync needs PyTorch 2.11 or later, and this is {torch.__version__}.")

setup(
    version=version(),
    license="Apache-2.0",
    ext_modules=[extension()],
    cmdclass={"build_ext": Build, "sdist": SourceWithHeaders},
)

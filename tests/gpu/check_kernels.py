"""Compiles the kernels for sm_80 and sm_90, and checks what ptxas and the PTX say of them."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The fewest 16-byte loads and stores in each kernel: four a thread for each case that has them.
WIDE_ACCESSES = {
    "TransferBody": (4 * 20, 4 * 14),
    "MeasureBody": (4 * 4, 4 * 4),
    "SumRowsBody": (4, 4),
    "QuantizeBody": (2, 1),
    "DequantizeBody": (0, 1),
    "ToHalvesBody": (1, 0),
    "FromHalvesBody": (0, 1),
    "ChunkSumsBody": (2, 0),
    "RowSumsBody": (4, 2),
    "AdamWBody": (3 * 6 + 4, 3 * 6),
    "RefreshBody": (1, 1),
}
# With more, fewer than four blocks of 256 threads fit on a multiprocessor.
MOST_REGISTERS = 64


def faults_of(body: str, ptx: str, report: str) -> list[str]:
    loads = len(re.findall(r"ld\.global\.\w+\.v4\.[bu]32", ptx))
    stores = len(re.findall(r"st\.global\.\w+\.v4\.[bu]32", ptx))
    registers = int(re.findall(r"Used (\d+) registers", report)[0])
    print(f"  {body}: {registers} registers, {loads} wide loads, {stores} wide stores")
    checks = {
        "spills, or has a stack frame": " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill"
        not in report,
        "has too few 16-byte loads": loads < WIDE_ACCESSES[body][0],
        "has too few 16-byte stores": stores < WIDE_ACCESSES[body][1],
        "has too many registers": registers > MOST_REGISTERS,
        "has a barrier or an atomic": bool(re.search(r"\b(bar|barrier|atom|red)\.", ptx)),
    }
    return [f"{body} {fault}" for fault, found in checks.items() if found]


def check(nvcc: Path, architecture: str, folder: Path) -> list[str]:
    print(architecture)
    target = folder / "kernels.ptx"
    flags = [f"-arch={architecture}", "-o"]
    source = [f"-I{HERE.parents[1] / 'include'}", str(HERE / "kernels.cu")]
    subprocess.run([nvcc, "-std=c++20", "-ptx", *flags, target, *source], check=True)
    log = subprocess.run(
        [nvcc.with_name("ptxas"), "-v", *flags, folder / "kernels.cubin", target],
        check=True,
        capture_output=True,
        text=True,
    ).stderr
    reports = {part.split("'")[0]: part for part in log.split("Compiling entry function '")[1:]}
    entries = {part.split("(")[0]: part for part in target.read_text().split(".entry ")[1:]}
    faults = []
    for body in WIDE_ACCESSES:
        names = [name for name in entries if f"{len(body)}{body}" in name]
        if not names:
            faults.append(f"{body} was not compiled")
        for name in names:
            faults += faults_of(body, entries[name], reports[name])
    return [f"{architecture}: {fault}" for fault in faults]


def main() -> int:
    nvcc = shutil.which(sys.argv[1] if len(sys.argv) > 1 else "nvcc")
    if nvcc is None:
        sys.exit("nvcc is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        faults = [
            f for a in ("sm_80", "sm_90") for f in check(Path(nvcc).resolve(), a, Path(folder))
        ]
    print("\n".join(faults) or "no spills, and 16-byte accesses throughout")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

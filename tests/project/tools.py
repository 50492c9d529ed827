"""What the tests of the project as a whole share."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
INCLUDE = ROOT / "include"
LIBRARY = INCLUDE / "gradsync"


def headers() -> list[str]:
    """Every header, relative to include/gradsync."""
    return sorted(path.relative_to(LIBRARY).as_posix() for path in LIBRARY.rglob("*.*"))


def setting(name: str) -> list[str]:
    """A colon-separated list that tests/cmake/project.cmake has put in the environment."""
    return [item for item in os.environ.get(f"GRADSYNC_{name}", "").split(":") if item]


def attempt(*command: str | Path, cwd: Path | None = None) -> tuple[bool, str]:
    """Whether a command succeeds, and all that it prints."""
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, "LC_ALL": "C"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    return done.returncode == 0, done.stdout


def run(*command: str | Path, cwd: Path | None = None) -> str:
    succeeded, output = attempt(*command, cwd=cwd)
    if not succeeded:
        raise AssertionError(f"{' '.join(map(str, command))} failed:\n{output[-6000:]}")
    return output

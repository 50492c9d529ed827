"""`python -m gradsync train.py`: runs a script that was written for DDP on gradsync."""

import ast
import os
import re
import sys
from typing import Any

from gradsync import patch

USAGE = """\
usage: python -m gradsync [--OPTION=VALUE ...] (SCRIPT | -m MODULE) [ARGUMENT ...]
       torchrun ... -m gradsync [--OPTION=VALUE ...] (SCRIPT | -m MODULE) [ARGUMENT ...]

Runs the script with gradsync's wrapper in place of PyTorch's DistributedDataParallel.
Each option goes to every wrapper: --deadline=60 --check-replicas=False --wire-dtype=bfloat16"""


def _parse_option(argument: str) -> tuple[str, Any]:
    name, equals, text = argument.removeprefix("--").partition("=")
    if not equals:
        raise ValueError(f"{argument} needs a value, as in {argument}=VALUE.")
    name = name.replace("-", "_")
    if name == "wire_dtype" and text != "None":
        return name, text
    try:
        return name, ast.literal_eval(text)
    except (SyntaxError, ValueError):
        raise ValueError(f"the value in {argument} is no Python literal, such as False.") from None


def _interpreter_flags() -> list[str]:
    """What came before `-m gradsync`, such as the `-u` that torchrun passes."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if before[-1:] == ["gradsync"]:
        before[-2:] = ["".join(before[-2:])]
    last = re.fullmatch(r"-(\w*)mgradsync", before[-1]) if before else None
    if last is None:
        return []
    return before[:-1] + ([f"-{last[1]}"] if last[1] else [])


def _main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        return print(USAGE)
    options = []
    while arguments and arguments[0].startswith("--"):
        options.append(_parse_option(arguments.pop(0)))
    if not arguments or (arguments[0].startswith("-") and arguments[0] != "-m"):
        raise ValueError("name a script, or a module after -m.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("Python's flags -E, -I and -S would leave the script on PyTorch's DDP.")
    patch(**dict(options))
    # A new interpreter inherits the patch, and runs the script as if nothing had come before.
    os.execv(sys.executable, [sys.executable, *_interpreter_flags(), *arguments])


if __name__ == "__main__":
    try:
        _main(sys.argv[1:])
    except ValueError as error:  # gradsync's own UsageError is one too
        print(f"gradsync: {error}\n\n{USAGE}", file=sys.stderr)
        sys.exit(2)

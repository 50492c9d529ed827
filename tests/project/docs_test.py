"""Code in the manual is copied from files that are built or run, and its links lead somewhere."""

import re
import tempfile
import unittest
from pathlib import Path

from tools import ROOT

FENCE = re.compile(r"^(?:([^\n]*)\n)? *```(\S*)\n(.*?)^ *```$", re.M | re.S)
MARKER = re.compile(r"\s*<!-- from: (\S+) -->")
LINK = re.compile(r"\]\((?![a-z]+:)([^)#\s]*)(?:#([^)\s]+))?\)")
CODE = {"cpp", "c++", "cuda", "python", "py"}


def stripped(text: str) -> str:
    return "\n" + "\n".join(line.strip() for line in text.strip().splitlines()) + "\n"


def anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.+)", FENCE.sub(r"\1", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def faults_of(page: Path) -> list[str]:
    text = page.read_text()
    faults = []
    for before, language, code in FENCE.findall(text):
        block = f"the block that begins {code.strip()[:40]!r}"
        marker = MARKER.fullmatch(before)
        if marker is None:
            faults += [f"{block} has no <!-- from: ... --> line"] if language in CODE else []
        elif not (ROOT / marker[1]).is_file():
            faults.append(f"{block} is from {marker[1]}, which does not exist")
        elif stripped(code) not in stripped((ROOT / marker[1]).read_text()):
            faults.append(f"{block} is not in {marker[1]}")
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub(r"\1", text))
    for path, anchor in LINK.findall(prose):
        target = page.parent / path if path else page
        if not target.exists():
            faults.append(f"the link to {path} leads nowhere")
        elif anchor and target.suffix == ".md" and anchor not in anchors(target):
            faults.append(f"{target.name} has no heading for #{anchor}")
    return [f"{page.name}: {fault}" for fault in faults]


class Docs(unittest.TestCase):
    maxDiff = None

    def test_the_manual_keeps_the_rules(self):
        pages = [*ROOT.glob("README.md"), *(ROOT / "docs").rglob("*.md")]
        self.assertGreater(len(pages), 3)
        self.assertEqual([fault for page in pages for fault in faults_of(page)], [])

    def test_each_kind_of_breach_is_found(self):
        marker = "<!-- from: examples/quickstart.cpp -->\n"
        for text, words in (
            (f"{marker}```cpp\n  int main() {{\n```\n# A `b`\n[x](#a-b) `[&](int)`\n", None),
            ("```sh\nmake\n```\n```cpp\nint main() {\n```\n", "has no <!-- from"),
            (f"{marker}\n```python\nimport os\n```\n", "has no <!-- from"),
            (f"{marker}```cpp\nint main()\n```\n", "is not in examples/quickstart.cpp"),
            (f"{marker}```cpp\nint main() {{\nreducer.finish();\n```\n", "is not in"),
            ("<!-- from: gone.cpp -->\n```cpp\nint x;\n```\n", "does not exist"),
            ("See [this](gone.md).\n", "leads nowhere"),
            ("# Title\n[`this`](page.md#other)\n", "no heading for #other"),
        ):
            with self.subTest(text), tempfile.TemporaryDirectory() as folder:
                page = Path(folder, "page.md")
                page.write_text(text)
                faults = faults_of(page)
                self.assertEqual(len(faults), 0 if words is None else 1, faults)
                self.assertIn(words or "", "".join(faults))


if __name__ == "__main__":
    unittest.main()

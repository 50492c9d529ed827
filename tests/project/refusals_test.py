"""A policy that cannot work gives one compile error, which names the cause in its first lines."""

import os
import tempfile
import unittest
from pathlib import Path

from tools import INCLUDE, attempt, run

COMPILER = os.environ.get("CXX", "g++")
FLAGS = ["-std=c++20", f"-I{INCLUDE}"]
FIRST_LINES = 6

PRELUDE = """
#include <gradsync/gradsync.hpp>
using namespace gradsync;

struct NotConst { Plan plan(const PlanInput&); };
struct ReturnsBool { bool judge(const Absence&) const; };
struct NoReduce : wire::Plain { void reduce() {} };
struct NoAbort : backend::Threads { void abort() {} };
struct NoSlices : backend::Threads { void all_gather() {} };
struct NoShape { const char* name() const; DType dtype() const; };
struct Whole : wire::Plain { static constexpr WireTraits traits() { return {.name = "whole"}; } };

const std::vector<Parameter> model;
const Options options;
const bucketing::BySize by_size;
const bucketing::Sharded<> sharded;
"""

# The arguments of a reducer, and what the error must say. None means that there is no error.
CASES = {
    "model, NoSlices(), options, by_size, precision::Native<Whole>()": None,
    "model, {}, options, NotConst()": "a bucketing policy needs `Plan plan(const PlanInput&)",
    "model, {}, options, by_size, wire::Bf16()": "a precision policy needs `DType",
    "model, {}, options, sharded, precision::MainGrad<NoReduce>()": "and reduce(exchange)",
    "model, {}, options, by_size, precision::Native(), ReturnsBool()": "needs `Verdict judge(",
    "model, NoAbort()": "a backend needs rank, size, device",
    "std::vector<NoShape>(), {}": "a parameter view needs const members name(), shape() and",
    "model, {}, options, sharded, precision::Native<Whole>()": "needs a shardable wire",
    "model, NoSlices(), options, sharded": "sharded bucketing needs a backend with reduce_scatter",
    "model, NoSlices(), options, by_size, precision::Native<wire::Int8>()": "this wire needs a",
}


class Refusals(unittest.TestCase):
    def test_each_mistake_is_one_error_in_the_first_lines(self):
        with tempfile.TemporaryDirectory() as folder:
            prelude = Path(folder, "prelude.hpp")
            prelude.write_text(PRELUDE)
            run(COMPILER, *FLAGS, "-x", "c++-header", prelude, "-o", f"{prelude}.gch")
            source = Path(folder, "mistake.cpp")
            for arguments, words in CASES.items():
                source.write_text(f"int main() {{ Reducer reducer({arguments}); }}\n")
                with self.subTest(arguments):
                    self.check(
                        words,
                        *attempt(COMPILER, *FLAGS, "-fsyntax-only", "-include", prelude, source),
                    )

    def check(self, words: str | None, compiled: bool, output: str):
        self.assertEqual(compiled, words is None, output)
        if words is None:
            return
        # How many lines say where a header was included from depends on the precompiled prelude.
        lines = [line for line in output.splitlines() if " from /" not in line]
        errors = [line for line in lines if "error:" in line]
        self.assertEqual(len(errors), 1, output)
        self.assertIn(errors[0], lines[:FIRST_LINES], output)
        self.assertIn("gradsync: ", errors[0])
        self.assertIn(words, errors[0])


if __name__ == "__main__":
    unittest.main()

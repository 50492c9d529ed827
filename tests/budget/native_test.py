"""A steady step through the C++ API does no more than DDP's. count.cpp does the counting."""

import json
import os
import subprocess
import unittest

from budget import ddp, page, verdict
from budget.cases import FORMS, NATIVE, ROOT, Case, Counts, cases_of, most


def count(case: Case) -> Counts:
    lines = [[case.form], case.sizes, case.late, *map(case.arrivals, range(case.ranks))]
    text = "".join(" ".join(map(str, line)) + "\n" for line in lines)
    printed = subprocess.check_output([os.environ["GRADSYNC_BUDGET_COUNT"]], input=text, text=True)
    return most(Counts(**json.loads(line)) for line in printed.splitlines())


class Budget(unittest.TestCase):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        cases = [case for form in FORMS[NATIVE] for case in cases_of(NATIVE, form)]
        cls.ours = {case: count(case) for case in cases}

    def test_no_count_exceeds_ddps_by_other_than_the_stated_amount(self):
        faults = [
            each for form in FORMS[NATIVE] for each in verdict.faults(NATIVE, form, self.ours)
        ]
        self.assertFalse(faults, "\n" + "\n".join(faults))

    def test_one_more_of_any_count_is_a_fault(self):
        case = Case(NATIVE, "default", "GPT-2", 8)
        for name, theirs in ddp.counts(case)._asdict().items():
            more = {name: max(getattr(self.ours[case], name), theirs) + 1}
            worse = self.ours | {case: self.ours[case]._replace(**more)}
            self.assertIn(f"'{name}'", "".join(verdict.faults(NATIVE, "default", worse)))

    def test_the_counts_cover_every_gradient(self):
        for case in cases_of(NATIVE, "default"):
            size = 4 * sum(case.sizes)
            self.assertGreaterEqual(min(self.ours[case].read, self.ours[case].written), 2 * size)
            self.assertGreaterEqual(self.ours[case].sent, size)

    def test_the_manual_has_these_counts(self):
        self.assertEqual(page.faults(NATIVE, page.full_table(NATIVE, self.ours)), [])
        self.assertEqual(page.faults("summary", page.summary()), [])

    def test_the_manual_explains_each_excess(self):
        text = (ROOT / "docs/gpu-budget.md").read_text()
        for reason in {excess.reason for excess in verdict.stated().values()}:
            self.assertTrue(f"\n| {reason} |" in text, reason)


if __name__ == "__main__":
    unittest.main()

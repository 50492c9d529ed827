"""Includes point one way, and a third-party library is included only where it belongs."""

import re
import unittest
from graphlib import CycleError, TopologicalSorter

from tools import LIBRARY, headers

POLICIES = {"bucketing", "precision", "unused"}
BASE = {"detail/util", "core", "detail/plan", "device"}
COMMUNICATION = BASE | {"backend", "detail/comm"}
INSIDE = {"detail/reducer", "detail/sparse", "detail/buffers"}
# What each layer may include besides itself. "top" is the headers that are in no folder.
BELOW = {
    "detail/util": set(),
    "core": {"detail/util"},
    "detail/plan": {"detail/util", "core"},
    "device": {"detail/util", "core"},
    **{family: BASE for family in (*POLICIES, "backend")},
    "detail/comm": BASE | {"backend"},
    **{part: COMMUNICATION | POLICIES for part in INSIDE},
    "detail/optimizer": COMMUNICATION | POLICIES | {"detail/reducer"},
    "top": COMMUNICATION | POLICIES | INSIDE | {"detail/optimizer"},
    # An adapter reaches a reducer only as a user's would, so not through detail/reducer.
    "adapters": COMMUNICATION | POLICIES | {"detail/buffers", "top"},
    "elastic": COMMUNICATION | POLICIES | {"top"},
    "c_api": COMMUNICATION | POLICIES | {"top", "adapters", "elastic"},
    "benchmarking": COMMUNICATION | POLICIES | {"top"},
    "testing": COMMUNICATION | POLICIES | {"top"},
}
SYSTEM = (
    r"(sys|linux|net)/|(netdb|ifaddrs|unistd|fcntl|sched|signal|poll|pthread|cpuid)\.h|\w+intrin\.h"
)
C_LIBRARY = r"c_api/(optional_backends|library)-inl"
# The headers that may reach each library, directly or through another header.
THIRD_PARTY = {
    r"mpi\.h": r"backend/(mpi\.hpp|detail/mpi/)|benchmarking/|" + C_LIBRARY,
    r"gloo/": r"(backend|elastic)/(gloo\.hpp|detail/gloo/standalone/)|" + C_LIBRARY,
    r"nccl\.h": r"(backend|c_api|benchmarking)/(detail/)?nccl",
    r"benchmark/": r"benchmarking/",
    r"cuda\w*\.h|cub/|nvtx3/": (
        r"device/cuda/|(backend|c_api|benchmarking)/(detail/)?nccl|\w+\.cuh"
    ),
    r"thrust/": r"adapters/thrust",
    r"dlpack/": r"adapters/dlpack",
    r"(torch|ATen|c10)/": r"adapters/torch|(backend|elastic)/(detail/)?c10d",
    SYSTEM: r"(?!core|detail/(util|plan))",
}
STANDARD = r"([a-z_]+|std(def|int)\.h)$"


def layer(header: str) -> str:
    if header == "version.hpp":
        return "core"
    if header in ("c_api.h", "elastic.hpp"):
        return header.partition(".")[0]
    if header == "channel.hpp":
        return "detail/comm"
    if header.startswith("detail/"):
        return "/".join(header.split("/")[:2])
    return header.split("/")[0] if "/" in header else "top"


def direction_faults(header: str, included: str) -> list[str]:
    source, target = layer(header), layer(included)
    faults = []
    if header != "gradsync.hpp" and target not in BELOW[source] | {source}:
        faults.append(f"{source} may not include {target}")
    if (
        source.startswith("detail/")
        and target in POLICIES | {"backend"}
        and not included.endswith("/any.hpp")
    ):
        faults.append("detail may name no concrete policy")
    if included.endswith(".cuh") and not header.endswith(".cuh"):
        faults.append("only a .cuh header may need nvcc")
    return [f"{header} includes {included}: {fault}" for fault in faults]


def faults_of(texts: dict[str, str]) -> list[str]:
    includes = {
        # A header ends by including its bodies, which include the header.
        name: re.findall(
            r'^\s*#\s*include [<"](.+)[>"]', text.split("#ifndef GRADSYNC_COMPILED")[0], re.M
        )
        for name, text in texts.items()
    }
    ours = {
        name: [path.removeprefix("gradsync/") for path in paths if path.startswith("gradsync/")]
        for name, paths in includes.items()
    }
    faults = [f"{name} is in no known layer" for name in texts if layer(name) not in BELOW]
    faults += [
        f"{a} includes {b}, which is missing" for a in ours for b in ours[a] if b not in ours
    ]
    try:
        order = list(TopologicalSorter(ours).static_order())
    except CycleError as error:
        return [f"a cycle: {error.args[1]}"]
    if faults:
        return faults

    reached: dict[str, set[str]] = {}
    for name in order:
        foreign = {path for path in includes[name] if not re.match(f"gradsync/|{STANDARD}", path)}
        reached[name] = foreign.union(*(reached[other] for other in ours[name]))
        for other in ours[name]:
            faults += direction_faults(name, other)
        for path in sorted(reached[name]):
            homes = [home for library, home in THIRD_PARTY.items() if re.match(library, path)]
            if not any(re.match(home, name) for home in homes):
                faults.append(f"{name} may not depend on <{path}>")
    return faults


class Layers(unittest.TestCase):
    def setUp(self):
        self.texts = {header: (LIBRARY / header).read_text() for header in headers()}

    def test_the_library_keeps_the_rules(self):
        self.assertEqual(faults_of(self.texts), [])

    def test_no_adapter_or_policy_reaches_into_a_reducer(self):
        users = [name for name, text in self.texts.items() if re.search(r"\bAccess::", text)]
        self.assertEqual({layer(name) for name in users}, {"top"})

    def test_each_kind_of_breach_is_found(self):
        for header, included, words in (
            (
                "core/report.hpp",
                "gradsync/detail/plan/forecast.hpp",
                "core may not include detail/plan",
            ),
            (
                "device/element.hpp",
                "gradsync/detail/plan/forecast.hpp",
                "device may not include detail/plan",
            ),
            ("unused/any.hpp", "gradsync/bucketing/groups.hpp", "unused may not include bucketing"),
            ("reducer.hpp", "gradsync/adapters/span.hpp", "top may not include adapters"),
            (
                "detail/reducer/launcher.hpp",
                "gradsync/precision/int8_wire.hpp",
                "no concrete policy",
            ),
            ("backend/detail/nccl/monitor.hpp", "gradsync/device/cuda/device.cuh", "may need nvcc"),
            ("adapters/span.hpp", "gradsync/detail/reducer/lease.hpp", "adapters may not include"),
            ("core/dtype.hpp", "gradsync/core/view.hpp", "a cycle"),
            ("core/dtype.hpp", "gradsync/core/nothing.hpp", "is missing"),
            ("backend/threads.hpp", "mpi.h", "backend/threads.hpp may not depend on <mpi.h>"),
            ("gradsync.hpp", "gradsync/backend/mpi.hpp", "gradsync.hpp may not depend on <mpi.h>"),
            ("adapters/span.hpp", "boost/span.hpp", "may not depend on <boost/span.hpp>"),
            ("detail/util/bits.hpp", "unistd.h", "may not depend on <unistd.h>"),
        ):
            with self.subTest(words):
                broken = {**self.texts, header: f'#include "{included}"\n{self.texts[header]}'}
                self.assertIn(words, "\n".join(faults_of(broken)))


if __name__ == "__main__":
    unittest.main()

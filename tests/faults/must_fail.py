"""Run this folder's tests against the tree named first, and succeed only if each fails there.

A failure counts only if it is an `assert` in the test's own body. So an import, an unknown flag, a
broken fixture or a skip does not pass for the fault. Further arguments go to pytest.
"""

import os
import sys
from pathlib import Path

import pytest


class Verdicts:
    def __init__(self):
        self.expected, self.shown, self.others = [], {}, {}

    def pytest_collection_finish(self, session):
        self.expected = [item.nodeid for item in session.items]

    def pytest_runtest_makereport(self, item, call):
        if (error := call.excinfo) is None:
            return
        own = error.traceback[-1].frame.code.raw is item.function.__code__
        found = self.shown if own and error.type is AssertionError else self.others
        found[item.nodeid] = error.exconly().splitlines()[0][:200]

    def report(self):
        """Whether every test showed its fault."""
        for name in self.expected:
            if name in self.shown and name not in self.others:
                print(f"shown      {name}\n           {self.shown[name]}")
            else:
                print(f"NOT SHOWN  {name}\n           {self.others.get(name, 'it did not fail')}")
        return not self.others and set(self.shown) == set(self.expected)


def main(tree, *options):
    tree = Path(tree).resolve()
    sys.path.insert(0, str(tree))
    os.environ["PYTHONPATH"] = str(tree)  # for the services that tests start
    verdicts = Verdicts()
    quiet = ["-q", "--tb=no", "-rN", "-p", "no:cacheprovider"]
    status = pytest.main([str(Path(__file__).parent), *quiet, *options], plugins=[verdicts])
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "fedpriv" and tree not in Path(module.__file__).parents:
            return f"{name} was imported from outside {tree}"
    if not verdicts.report() or status != pytest.ExitCode.TESTS_FAILED:
        return f"not every test shows its fault on {tree}"
    print(f"all {len(verdicts.expected)} tests fail there by their own assertions")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

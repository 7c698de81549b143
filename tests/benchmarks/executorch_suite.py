"""ExecuTorch's own operator tests, with `patch_torch` and without. It fails if the patch loses a test."""

import argparse
import collections
import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
import os
import sys
import tempfile

import pytest

FLOWS = ["portable", "xnnpack", "xnnpack_static_int8_per_channel"]


class Outcomes:
    def __init__(self, every):
        self.every, self.by_test = every, {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[:: self.every]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or report.outcome != "passed":
            self.by_test[report.nodeid] = report.outcome


def outcomes(flow, patched, options):
    import refunc

    (folder,) = importlib.util.find_spec("executorch.backends.test.suite.operators").submodule_search_locations
    plugin, words = Outcomes(options.every), [folder, "-m", f"flow_{flow}", "-k", options.k, "-p", "no:cacheprovider"]
    with tempfile.TemporaryDirectory() as scratch, open(os.devnull, "w") as silence:
        os.chdir(scratch)
        with contextlib.redirect_stdout(silence), refunc.patch_torch() if patched else contextlib.nullcontext():
            pytest.main([*words, "-c", os.devnull, "--rootdir", folder], plugins=[plugin])
    return plugin.by_test


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flows", nargs="+", default=FLOWS)
    parser.add_argument("--every", type=int, default=1, help="run only every n-th test")
    parser.add_argument("-k", default="", help="as for pytest")
    options, lost = parser.parse_args(), False
    for flow in options.flows:
        # Unlike a Pool, this raises an error if a kernel takes its process down.
        with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            stock, ours = pool.map(outcomes, [flow] * 2, (False, True), [options] * 2)
        for side, found in (("torch", stock), ("refunc", ours)):
            print(f"{flow}, {side}: {dict(collections.Counter(found.values()))}", flush=True)
        for name, outcome in stock.items():
            if ours.get(name) != outcome:
                print(f"  {name}: {outcome} with torch, {ours.get(name)} with refunc")
                lost |= ours.get(name) != "passed"
        lost |= not stock
    return int(lost)


if __name__ == "__main__":
    sys.exit(main())

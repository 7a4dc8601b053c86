"""These tests start real daemons, so they run only in the namespaces that `run.sh` makes."""

import os

import pytest

from tests.launch.distributed.conftest import losses, recipe, start  # noqa: F401

if os.environ.get("FORKWISE_SERVICES") != "isolated":
    collect_ignore_glob = ["test_*.py"]


def pytest_runtest_setup():
    if os.environ.get("FORKWISE_SERVICES") != "isolated":  # pytest was given the file by name
        pytest.fail("run this test with `make test-services`", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    """Everything that these tests need is installed, so a skip could only hide a fault."""
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"nothing may be skipped: {report.longrepr}"
    return report

"""Fixtures that all test packages share."""

import contextlib
import logging
import signal

import pytest

from benchmarks.workloads import DATA_DIRECTORY
from sepset_kernels.dispatch import require_compilation

# Most tests are small enough to be interpreted. tests/kernels/test_interpretation.py compares the two forms.
require_compilation()


@pytest.fixture(scope="session")
def data():
    """The directory of public data sets, which is not part of the project."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("no public data directory: set SEPSET_DATA")
    return DATA_DIRECTORY


@pytest.fixture(scope="session", autouse=True)
def restore_sigint_handler():
    """Handle SIGINT, which a background job of a shell ignores, so that the tests that send it terminate."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def start_dask_client():
    """Start a local Dask cluster of two single-threaded worker processes, and yield its client."""
    from distributed import Client, LocalCluster

    cluster_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster, Client(cluster) as client:
        client.wait_for_workers(2, timeout=120)
        yield client


@pytest.fixture(scope="module")
def client():
    with start_dask_client() as client:
        yield client


@pytest.fixture
def disposable_client():
    """A client for a test that kills a worker, which Dask does not always replace."""
    with start_dask_client() as client:
        yield client

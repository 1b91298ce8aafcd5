import os

os.environ["REPLAYSVC_CHECK_LOCKS"] = "1"  # before the package is imported

import pytest
from hypothesis import HealthCheck, settings

import replaysvc
from replaysvc.core import locks
from tests.support.server import ServerProcess

# Seeded and untimed, so that a property test gives the same verdict on every run.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def locks_are_held():
    yield
    found, locks.violations[:] = locks.violations[:], []
    assert found == []


@pytest.fixture
def server(tmp_path):
    """A server of the test's own."""
    with ServerProcess(tmp_path / "data") as process:
        yield process


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("shared") / "data") as process:
        yield process


@pytest.fixture(params=["open", "server"])
def store(request, tmp_path):
    """An empty store, once in-process and once on a server that the tests share, which is quick."""
    if request.param == "open":
        with replaysvc.open(tmp_path / "data") as opened:
            yield opened
        return
    address = request.getfixturevalue("shared_server").address
    with replaysvc.connect(address, timeout=60) as connected:
        yield connected
    with replaysvc.connect(address, timeout=60) as connected:
        for name in connected.tables():
            connected.delete_table(name)


class Backend:
    """A store whose files a test can see, and which it can restart."""

    def __init__(self, kind, data):
        self.data = data
        self.server = ServerProcess(data) if kind == "server" else None
        self.start()

    def start(self):
        self.store = (
            replaysvc.connect(self.server.start().address, timeout=60)
            if self.server
            else replaysvc.open(self.data)
        )
        return self.store

    def stop(self):
        self.store.close()
        if self.server:
            assert self.server.stop() == 0

    def restart(self):
        self.stop()
        return self.start()

    def files(self, pattern="*"):
        return sorted(path for path in self.data.rglob(pattern) if path.is_file() and path.name != ".lock")


@pytest.fixture(params=["open", "server"])
def backend(request, tmp_path):
    running = Backend(request.param, tmp_path / "data")
    yield running
    running.stop()

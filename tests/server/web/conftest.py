import pytest

import replaysvc
from tests.support.web import WebServer


@pytest.fixture(scope="package")
def web(tmp_path_factory):
    with WebServer(tmp_path_factory.mktemp("web") / "data") as process:
        yield process
        assert "Traceback" not in process.log


@pytest.fixture
def store(web):
    """The store behind `web`, which each test finds empty."""
    with replaysvc.connect(web.address, timeout=60) as connected:
        yield connected
    with replaysvc.connect(web.address, timeout=60) as connected:
        for name in connected.tables():
            connected.delete_table(name)

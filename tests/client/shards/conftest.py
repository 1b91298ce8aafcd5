import pytest

import replaysvc
from tests.support.server import ServerProcess


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with ServerProcess(folder / "a") as a, ServerProcess(folder / "b") as b, ServerProcess(folder / "c") as c:
        yield sorted([a, b, c], key=lambda server: server.address)


@pytest.fixture
def shards(servers):
    addresses = [server.address for server in servers]
    with replaysvc.connect(addresses, timeout=60) as store:
        yield store
    for address in addresses:
        with replaysvc.connect(address, timeout=60) as store:
            for name in store.tables():
                store.delete_table(name)

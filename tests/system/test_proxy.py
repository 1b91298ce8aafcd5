"""A server behind a real nginx."""

import contextlib
import re
import shutil
import socket

import numpy as np
import pytest

import replaysvc
from tests.support.waiting import wait_until
from tests.system.programs import CACHE, ROOT, running

NGINX = shutil.which("nginx") or shutil.which(CACHE / "debian/usr/sbin/nginx")
pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx: see tests/system/install.sh")
DEFAULTS = "server { listen 127.0.0.1:7410 http2; location / { grpc_pass grpc://127.0.0.1:7411; } }"
NOISE = np.random.default_rng(0).integers(0, 256, (8, 1_500_000), np.uint8)  # each step is over nginx's 1 MiB


@contextlib.contextmanager
def behind_nginx(server, folder, block):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    block = re.sub(
        r"127.0.0.1:741(\d)", lambda m: server.address if m[1] == "1" else f"127.0.0.1:{port}", block
    )
    paths = "".join(
        f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {paths} {block} }}"
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running(NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr", log=folder / "nginx.log"):
        wait_until(listening)
        with replaysvc.connect(f"127.0.0.1:{port}", timeout=60) as store:
            yield store


def test_the_default_body_limit_is_named(server, tmp_path, caplog):
    with behind_nginx(server, tmp_path, DEFAULTS) as store:
        writer = store.create_table("train", 100).writer()
        writer.add({"noise": NOISE[0]})
        wait_until(lambda: "client_max_body_size 0" in caplog.text)
        with pytest.raises(replaysvc.WriteTimeout, match=r"keeps trying.*body limit") as failure:
            writer.flush(timeout=0.5)
        assert "TLS" not in str(failure.value) + caplog.text
        assert "too large" in (tmp_path / "nginx.log").read_text()
        writer._feed.stop()  # or closing the store would wait for it


def test_the_documented_settings_work(server, tmp_path, caplog):
    block = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    with behind_nginx(server, tmp_path, block) as store:
        table = store.create_table("train", 100)
        with table.writer(timeout=60) as writer:
            writer.extend({"noise": NOISE})
        assert np.array_equal(table.sample(1, len(NOISE))["noise"][0], NOISE)
    assert not caplog.text


def test_a_proxy_without_its_server_is_not_blamed_on_tls(server, tmp_path):
    with behind_nginx(server, tmp_path, DEFAULTS) as store:
        assert store.tables() == []
        server.kill()
        store._transport.timeout = 1
        with pytest.raises(replaysvc.Unavailable) as failure:
            store.tables()
    assert "TLS" not in str(failure.value)

"""The image and the Compose stack, under Podman and runc."""

import json
import os
import re
import urllib.request
from pathlib import Path

import pytest

import replaysvc
from tests.support.steps import check_streams, check_windows, make_steps
from tests.support.waiting import in_background, wait_until
from tests.system import images
from tests.system.isolation import is_isolated, isolated
from tests.system.programs import ROOT, SHORT, attempt, needs, run, running

pytestmark = [needs("buildah", "podman", "runc", "mmdebstrap"), pytest.mark.timeout(1800)]

ADDRESS, TOKEN = "127.0.0.1:7411", "a-token-for-the-test"
CONFINED = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=all", "--security-opt=no-new-privileges"]
# The host's network is that of the isolated test.
RUN = ["podman", "run", "--pull=never", "--network=host", *CONFINED]


@pytest.fixture(scope="module", autouse=True)
def built_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("podman")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in images.podman_settings(folder, "/run/replaysvc-tests").items():
            patch.setenv(name, value)
        if not is_isolated():  # the build needs the package registries
            images.build()
        yield
        if is_isolated():
            run("podman", "rm", "--all", "--force", "--time=0")


def is_healthy(container):
    """Podman times its health checks with systemd, so here they are run by hand."""
    return attempt("podman", "healthcheck", "run", container).returncode == 0


def inspect(container):
    return json.loads(run("podman", "container", "inspect", container))[0]


def finish(*arguments):
    """The exit status and the output of a container. Detached, since an attached Podman is slow to return."""
    container = run(*RUN, "--detach", *arguments)
    wait_until(lambda: not inspect(container)["State"]["Running"], timeout=120)
    logs = attempt("podman", "logs", container)
    return inspect(container)["State"]["ExitCode"], logs.stdout + logs.stderr


def serve(*flags):
    variable = f"--env=REPLAYSVC_TOKEN={TOKEN}"
    container = run(*RUN, "--detach", "--volume=data:/data", variable, *flags, images.SERVER)
    wait_until(lambda: is_healthy(container) or not inspect(container)["State"]["Running"], timeout=120)
    assert inspect(container)["State"]["Running"], attempt("podman", "logs", container).stderr
    return container


@isolated
def test_data_and_writers_outlive_the_container(tmp_path):
    first = serve()
    status = Path(f"/proc/{inspect(first)['State']['Pid']}/status").read_text()
    assert re.search(r"Name:\s+replaysvc\n", status)
    assert re.search(r"NSpid:.*\s1\n", status)
    assert re.search(r"Uid:\s+10001\s", status)
    with replaysvc.connect(ADDRESS, token="wrong") as stranger, pytest.raises(replaysvc.AccessDenied):
        stranger.tables()

    with replaysvc.connect(ADDRESS, token=TOKEN, timeout=60) as store:
        table = store.create_table("train", 100_000)
        with table.writer(1) as writer:
            writer.extend(make_steps(1, 0, 2500))
            writer.flush()
            run("podman", "stop", "--time=60", first)
            assert inspect(first)["State"]["ExitCode"] == 0
            assert attempt("podman", "logs", first).stderr.rstrip().endswith("stopped")
            run("podman", "rm", first)

            second = serve()
            assert check_streams(table) == [(1, 0, 2500)]
            writer.extend(make_steps(1, 2500, 3000))
            writer.flush()
            run("podman", "rm", "--force", "--time=0", second)  # SIGKILL

            third = serve()
            assert check_streams(table) == [(1, 0, 3000)]
            writer.extend(make_steps(1, 3000, 3500))
        assert check_streams(table) == [(1, 0, 3500)]
        check_windows(table.sample(16, 64))

    assert (
        json.loads(run("podman", "exec", third, "replaysvc", "stats", ADDRESS, "--json"))["train"]["steps"]
        == 3500
    )
    run("podman", "stop", third)
    assert finish("--volume=data:/data", images.SERVER, "verify", "/data")[0] == 0


@isolated
def test_the_image_needs_a_token_and_keeps_to_its_limits(tmp_path):
    status, output = finish(images.SERVER)
    assert status != 0
    assert "--token-file" in output

    code = (
        "import os, numpy; from replaysvc.core import machine;"
        "print(machine.usable_cpus(), machine.memory_limit(), len(os.listdir('/proc/self/task')))"
    )
    _, limited = finish("--cpus=1", "--memory=400m", "--entrypoint=python", images.SERVER, "-c", code)
    assert limited.split() == ["1", str(400 << 20), "1"]


@needs("docker-compose")
@isolated
def test_the_compose_stack_moves_real_batches(tmp_path, monkeypatch):
    socket = Path("/run/podman.sock")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{socket}")
    compose = ["docker-compose", "--file", ROOT / "deploy/compose.yaml"]
    monkeypatch.delenv("REPLAYSVC_TOKEN", raising=False)
    assert "REPLAYSVC_TOKEN" in attempt(*compose, "config").stderr
    monkeypatch.setenv("REPLAYSVC_TOKEN", TOKEN)

    # Compose builds through BuildKit, which Podman lacks, so check that it would build what we did.
    services = json.loads(run(*compose, "config", "--format=json"))["services"].values()
    assert {service["image"]: service["build"] for service in services if "build" in service} == {
        image: {"context": str(ROOT), "dockerfile": "deploy/Dockerfile", "target": target}
        for image, target in [(images.SERVER, "server"), (images.EXAMPLES, "examples")]
    }

    service = ["podman", "system", "service", "--time=0", os.environ["DOCKER_HOST"]]
    with running(*service, log=tmp_path / "podman.log"):
        wait_until(socket.exists)
        up = in_background(run, *compose, "up", "--detach", "--no-build")
        wait_until(lambda: up.done() or is_healthy("replaysvc-server-1"), timeout=180)
        up.result(180)
        try:
            check_the_stack(compose)
        finally:
            print(run(*compose, "logs", "--tail=5"))
            run(*compose, "down", "--volumes")


def check_the_stack(compose):
    wanted = 2000 if SHORT else 30_000
    with replaysvc.connect(ADDRESS, timeout=60) as store:  # through the published port
        wait_until(lambda: store.tables() == ["train"], timeout=180)
        table = store.table("train")
        wait_until(lambda: {stream.worker for stream in table.streams()} == {0, 1}, timeout=180)
        wait_until(lambda: len(table) >= wanted, timeout=600)
        wait_until(lambda: "batches/s" in run(*compose, "logs", "learner"), timeout=180)
        frames = table.sample(4, 64)["image"]
        assert frames.shape == (4, 64, 64, 64, 3)
        assert (frames[:, 1:] != frames[:, :-1]).any()

    request = urllib.request.Request(
        "http://127.0.0.1:7412/metrics", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        served = set(re.findall(r"(?m)^\w+", reply.read().decode()))
    watched = set(re.findall(r"\b(?:replaysvc|process)_\w+", (ROOT / "deploy/alerts.yaml").read_text()))
    assert set() < watched <= served

    run(*compose, "stop")
    for name in ("server", "learner", "actor-0", "actor-1"):
        assert inspect(f"replaysvc-{name}-1")["State"]["ExitCode"] == 0, name

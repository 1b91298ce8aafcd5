"""Partitions, frozen peers and dead actors. Run with -s to see how long each took to notice.

Each fault has a server and a client of its own. Since they mostly wait, all run at once.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import replaysvc
from tests.support.peer import WRITERS
from tests.support.server import ServerProcess, clean_environment
from tests.support.steps import write_steps
from tests.support.usage import usage
from tests.support.waiting import in_background, wait_until

PROMISED_SECONDS = 15
ROOT = Path(__file__).parents[2]
CLI = [sys.executable, "-m", "replaysvc"]
DROP_ALL = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }; "
DROP_ALL += "add rule ip cut in iifname wire drop"


def run(*command):
    return subprocess.run(
        command, check=True, capture_output=True, text=True, timeout=120, env=clean_environment()
    ).stdout


@contextmanager
def namespaces(label):
    """Command prefixes for 10.77.0.1 and 10.77.0.2, which are joined to each other and nothing else."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables")
    names = [f"replaysvc-{os.getpid()}-{label}-{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            try:
                run("ip", "netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr}")
            stack.callback(run, "ip", "netns", "delete", name)
        pair = ("name", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        run("ip", "-n", names[0], "link", "add", *pair)
        for number, name in enumerate(names, 1):
            run("ip", "-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for device in ("lo", "wire"):
                run("ip", "-n", name, "link", "set", "dev", device, "up")
        yield [("ip", "netns", "exec", name) for name in names]


class Scene:
    """A server and a busy client."""

    def __init__(self, stack, folder, inside=((), ())):
        self.inside = inside
        place = {"host": "10.77.0.1", "prefix": inside[0]} if inside[0] else {}
        self.server = stack.enter_context(ServerProcess(folder / "data", "--insecure", **place))
        self.at_rest = usage(self.server.pid)
        self.output = folder / "peer.log"
        with self.output.open("w") as output:
            command = [*inside[1], sys.executable, "-m", "tests.support.peer", self.server.address]
            self.peer = stack.enter_context(
                subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=output, stderr=output)
            )
        stack.callback(self.peer.kill)
        wait_until(lambda: self.said("ready") or self.peer.poll() is not None, 120)
        assert self.said("ready"), self.output.read_text()
        assert usage(self.server.pid).threads > self.at_rest.threads + WRITERS

    def said(self, text):
        return text in self.output.read_text()

    def server_let_go(self):
        """The margin is for the table's own threads and gRPC's, whose number varies."""
        return usage(self.server.pid).threads < self.at_rest.threads + WRITERS // 2

    def client_noticed(self):
        return self.said("keeps its data and will try again") and self.said("Waiting for the server")

    def assert_nothing_is_held(self):
        def released():
            stats = run(*self.inside[0], *CLI, "stats", self.server.address, "--json", "--timeout", "60")
            table = json.loads(stats)["train"]
            return table["writers"] == table["waiting_learners"] == 0 and table["cache_bytes"] < 1 << 20

        wait_until(released)
        assert "lost the writer" in self.server.log
        wait_until(lambda: usage(self.server.pid).sockets == self.at_rest.sockets)

    def assert_client_carries_on(self):
        self.peer.stdin.close()
        assert self.peer.wait(120) == 0 and self.said("whole"), self.output.read_text()
        assert "Traceback" not in self.server.log


def seconds_until(*conditions):
    began, taken = time.monotonic(), {}

    def all_met():
        for condition in conditions:
            if condition.__name__ not in taken and condition():
                taken[condition.__name__] = round(time.monotonic() - began, 1)
        time.sleep(0.05)
        return len(taken) == len(conditions)

    wait_until(all_met)
    return taken


def partition(stack, folder):
    scene = Scene(stack, folder, stack.enter_context(namespaces("cut")))
    for prefix in scene.inside:
        run(*prefix, "nft", DROP_ALL)
    taken = seconds_until(scene.server_let_go, scene.client_noticed)
    scene.assert_nothing_is_held()
    for prefix in scene.inside:
        run(*prefix, "nft", "delete table ip cut")
    scene.assert_client_carries_on()
    return taken


def frozen_client(stack, folder):
    scene = Scene(stack, folder)
    scene.peer.send_signal(signal.SIGSTOP)
    taken = seconds_until(scene.server_let_go)
    scene.assert_nothing_is_held()
    scene.peer.send_signal(signal.SIGCONT)
    scene.assert_client_carries_on()
    return taken


def frozen_server(stack, folder):
    scene = Scene(stack, folder)
    store = stack.enter_context(replaysvc.connect(scene.server.address))
    other = store.create_table("other", 100)
    write_steps(other, 0, 10)
    other.sample(1, 1)
    scene.server.process.send_signal(signal.SIGSTOP)
    calls = [in_background(len, other), in_background(other.sample, 1, 1, timeout=1)]

    def calls_failed():
        return all(call.done() for call in calls)

    taken = seconds_until(scene.client_noticed, calls_failed)
    assert [type(call.exception()) for call in calls] == [replaysvc.Unavailable] * 2
    scene.server.process.send_signal(signal.SIGCONT)
    scene.assert_client_carries_on()
    return taken


def dead_actor(stack, folder):
    scene = Scene(stack, folder)
    scene.peer.kill()
    taken = seconds_until(scene.server_let_go)
    scene.assert_nothing_is_held()
    return taken


FAULTS = [partition, frozen_client, frozen_server, dead_actor]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    def play(fault, folder):
        with ExitStack() as stack:
            return fault(stack, folder)

    started = {fault: in_background(play, fault, tmp_path_factory.mktemp(fault.__name__)) for fault in FAULTS}
    yield started
    for outcome in started.values():
        outcome.exception(280)


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_noticed_in_time_and_costs_no_step(outcomes, fault):
    taken = outcomes[fault].result(280)
    print(fault.__name__, taken)
    assert max(taken.values()) <= PROMISED_SECONDS


def test_listening_beyond_loopback_needs_a_token_or_insecure(tmp_path):
    (tmp_path / "token").write_text("sesame\n")
    with namespaces("open") as (here, there):
        with pytest.raises(subprocess.CalledProcessError) as refused:
            run(*here, *CLI, "serve", "--data", tmp_path / "data", "--listen", "0.0.0.0:7411")
        assert "--insecure" in refused.value.stderr
        token = ("--token-file", tmp_path / "token")
        for flags, variables in ((token, {}), ((), {"REPLAYSVC_INSECURE": "1"})):
            with ServerProcess(
                tmp_path / "data", *flags, host="0.0.0.0", prefix=here, env=variables
            ) as server:
                address = server.address.replace("0.0.0.0", "10.77.0.1")
                assert "no tables" in run(*there, *CLI, "stats", address, "--timeout", "60", *flags)


def test_default_address_is_loopback_only(tmp_path):
    with namespaces("default") as (here, there):
        command = [*here, *CLI, "serve", "--data", tmp_path / "data"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=clean_environment()) as server:
            try:
                assert any("listening on 127.0.0.1:7411" in line for line in server.stderr)
                with pytest.raises(subprocess.CalledProcessError):
                    run(*there, *CLI, "stats", "10.77.0.1:7411", "--timeout", "0")
            finally:
                server.kill()

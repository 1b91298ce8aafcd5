"""What can be checked of deploy/, replaysvc.machine and replaysvc.ray with no container and no cluster."""

import os
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from packaging.requirements import Requirement

import replaysvc
from replaysvc.core import machine
from replaysvc.server.access import Access
from replaysvc.server.config import tomllib
from replaysvc.server.serve import Server, ServerOptions
from tests.support.server import clean_environment

ROOT = Path(__file__).resolve().parent.parent


def test_the_pins_satisfy_the_declared_dependencies():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for name, lines in {
        "server": declared["project"]["dependencies"],
        "examples": declared["project"]["optional-dependencies"]["atari"],
        "build": declared["build-system"]["requires"],
    }.items():
        pins = dict(re.findall(r"(?m)^(\S+)==(\S+)", (ROOT / f"deploy/requirements/{name}.txt").read_text()))
        for wanted in map(Requirement, lines):
            if wanted.marker and not wanted.marker.evaluate({"python_version": "3.11"}):  # the image's
                continue
            assert pins.get(wanted.name, "0") in wanted.specifier, "run deploy/requirements/update.sh"


def test_the_probes_find_a_server_live_during_recovery_and_ready_only_after_it(tmp_path):
    yaml = pytest.importorskip("yaml")
    stateful_set = yaml.safe_load((ROOT / "deploy/kubernetes/statefulset.yaml").read_text())
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    probes = [container[name]["grpc"] for name in ("livenessProbe", "readinessProbe")]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert {f"0.0.0.0:{probe['port']}" for probe in probes} == {variables["REPLAYSVC_HEALTH"]}

    def passing():
        """Liveness, readiness, and the image's own check."""
        with grpc.insecure_channel(server.health_address, [("grpc.enable_http_proxy", 0)]) as channel:
            requests = [health_pb2.HealthCheckRequest(service=probe.get("service")) for probe in probes]
            replies = [health_pb2_grpc.HealthStub(channel).Check(request, timeout=60) for request in requests]
        check = subprocess.run(
            [sys.executable, ROOT / "deploy/healthcheck.py"],
            env=clean_environment(REPLAYSVC_HEALTH=server.health_address),
            check=False,
        )
        return [*(reply.status == reply.SERVING for reply in replies), check.returncode == 0]

    server = Server(ServerOptions(str(tmp_path), "127.0.0.1:0", access=Access("x"), health="127.0.0.1:0"))
    try:
        assert passing() == [True, False, False]
        server.start()
        assert passing() == [True, True, True]
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("membership", "files", "cpus", "memory"),
    [
        pytest.param(None, {}, 64, None, id="no cgroups"),
        pytest.param("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None, id="v2, unlimited"),
        pytest.param("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, 3, 4096, id="v2 container"),
        pytest.param(
            "0::/job/step",
            {"job/cpu.max": "10000 100000", "job/memory.max": "4096", "job/step/memory.max": "8192"},
            *(1, 4096),
            id="v2, limited by a parent",
        ),
        pytest.param(
            "5:memory:/pod\n3:cpu,cpuacct:/pod\n1:name=systemd:/pod",
            {
                "cpu/cpu.cfs_quota_us": "200",
                "cpu/cpu.cfs_period_us": "100",
                "memory/memory.limit_in_bytes": "4096",
            },
            *(2, 4096),
            id="v1 container",
        ),
        pytest.param(
            "5:memory:/\n3:cpu:/",
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100",
                "memory/memory.limit_in_bytes": "9223372036854771712",
            },
            *(64, None),
            id="v1, unlimited",
        ),
    ],
)
def test_limits_are_read_from_cgroups(tmp_path, monkeypatch, membership, files, cpus, memory):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (machine.usable_cpus(), machine.memory_limit()) == (cpus, memory)


@pytest.fixture
def on_ray():
    pytest.importorskip("ray")
    import replaysvc.ray

    return replaysvc.ray


def test_ray_shards_start_where_their_data_is(on_ray, caplog):
    def counts(found, shards):
        return {node: len(folders) for node, folders in on_ray._place(found, shards).items()}

    assert counts({"a": [], "b": []}, None) == {"a": 1, "b": 1}
    assert counts({"a": [], "b": [], "c": []}, 4) == {"a": 2, "b": 1, "c": 1}
    assert on_ray._place({"a": [], "b": ["x", "y"]}, None) == {"b": ["x", "y"]}
    assert on_ray._place({"a": ["x", "y"], "b": ["x", "y"]}, 2) == {"a": ["x"], "b": ["y"]}  # a shared disk
    assert not caplog.text
    assert counts({"a": ["x", "y"], "b": []}, 3) == {"a": 2, "b": 1}
    assert "adding 1 empty" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"data": ""}, "must be a path"),
        ({"shards": 0}, "shards must be"),
        ({"port": 70_000}, "port must be"),
        ({"cache_size": "much"}, "cache_size"),
        ({"timeout": -1}, "timeout must be"),
        ({}, r"Call ray\.init"),
    ],
)
def test_ray_start_checks_its_arguments_and_never_starts_a_cluster(on_ray, tmp_path, arguments, complaint):
    with pytest.raises(replaysvc.ReplayError, match=complaint):
        on_ray.start(**{"data": tmp_path} | arguments)

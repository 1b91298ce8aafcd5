"""What the alert rules need of a server's metrics."""

import re
import threading
from pathlib import Path

import prometheus_client

from replaysvc.engine.store import Engine
from replaysvc.protocol import wire
from replaysvc.server.web.metrics import Metrics


def test_failures_are_counted_from_zero_and_other_registries_are_left_alone(tmp_path):
    rules = (Path(__file__).parents[3] / "deploy/alerts.yaml").read_text()
    (outcomes,) = set(re.findall(r'outcome=~"(.*?)"', rules))
    engine = Engine(str(tmp_path))
    try:
        metrics = Metrics(engine, threading.Event())
        metrics.observe("Write", "ok", 0.1)
        for method in wire.SERVICE.methods:
            for outcome in outcomes.split("|"):
                labels = {"method": method.name, "outcome": outcome}
                assert metrics.registry.get_sample_value("replaysvc_requests_total", labels) == 0
        assert b"_created" not in prometheus_client.generate_latest(metrics.registry)
    finally:
        engine.close()
    (family,) = prometheus_client.Counter("theirs", "A user's own.", registry=None).collect()
    assert "theirs_created" in [sample.name for sample in family.samples]

"""The critical alerts, as Prometheus evaluates them."""

import json
import shutil

import pytest

from tests.system.programs import CACHE, ROOT, run

PROMTOOL = shutil.which("promtool") or shutil.which(CACHE / "debian/usr/bin/promtool")
pytestmark = pytest.mark.skipif(not PROMTOOL, reason="needs promtool: see tests/system/install.sh")
SERVER = {"job": "replaysvc", "instance": "a"}


def series(name, labels, values):
    """`values` has one sample a minute. `1x9` is ten ones, and `_x10` is ten missed scrapes."""
    pairs = ",".join(f'{key}="{value}"' for key, value in labels.items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def check(folder, alert, labels, inputs, firing, quiet):
    fired = [{"exp_labels": labels | {"severity": "critical"}}]
    expectations = [
        {"eval_time": f"{minute}m", "alertname": alert, "exp_alerts": fired if minute in firing else []}
        for minute in sorted([*firing, *quiet])
    ]
    test = {"interval": "1m", "input_series": inputs, "alert_rule_test": expectations}
    document = {"rule_files": [str(ROOT / "deploy/alerts.yaml")], "tests": [test]}
    (folder / "test.json").write_text(json.dumps(document))
    assert "SUCCESS" in run(PROMTOOL, "test", "rules", folder / "test.json")


@pytest.mark.parametrize(
    ("values", "firing", "quiet"),
    [
        pytest.param("0x200", [], [0, 30, 200], id="no damage"),
        pytest.param("0x99 1x200", [100, 155], [99, 165, 300], id="rises"),
        pytest.param("_x100 1x200", [100, 155], [99, 165, 300], id="first appears at 1"),
        pytest.param("0x9 _x190 1x100", [200, 255], [199, 265], id="rose during a gap"),
        pytest.param("1x99 _x200 2x100", [300, 355], [299, 365], id="rose again during a gap"),
        pytest.param("1x99 _x3000 1x100", [], [99, 3100, 3130, 3200], id="old damage after a gap"),
        pytest.param("3x99 0x99 1x100", [200], [100, 199, 265], id="in a table that was made anew"),
    ],
)
def test_damage(tmp_path, values, firing, quiet):
    labels = SERVER | {"table": "train"}
    inputs = [series("replaysvc_damaged_files_total", labels, values)]
    check(tmp_path, "ReplayDataDamaged", labels, inputs, firing, quiet)


@pytest.mark.parametrize(
    ("outcome", "values", "started", "firing", "quiet"),
    [
        pytest.param("NotEnoughData", "0+1x30", "0x30", [], [1, 30], id="no failure"),
        pytest.param("StorageFull", "0x30", "0x30", [], [1, 30], id="stays at 0"),
        pytest.param("StorageFull", "0x9 1x30", "0x40", [10, 13], [9, 17], id="rises"),
        pytest.param("StorageError", "_x10 1x30", "0x40", [10, 13], [9, 17], id="first appears at 1"),
        pytest.param("InternalError", "1x19 _x80 2x30", "0x130", [100, 103], [99, 107], id="rose in a gap"),
        pytest.param("InternalError", "1x19 _x80 1x30", "0x130", [], [19, 100, 103], id="old, after a gap"),
        pytest.param("StorageFull", "5x19 0x30", "0x19 1190x30", [], [19, 20, 23], id="a clean restart"),
        pytest.param("StorageFull", "1x50", "0x19 1190x30", [20, 23], [19, 27], id="again after a restart"),
    ],
)
def test_failing_requests(tmp_path, outcome, values, started, firing, quiet):
    labels = SERVER | {"method": "Write", "outcome": outcome}
    inputs = [
        series("replaysvc_requests_total", labels, values),
        series("process_start_time_seconds", SERVER, started),
    ]
    check(tmp_path, "ReplayRequestsFailing", labels, inputs, firing, quiet)

import re
from pathlib import Path

import pytest

import replaysvc
from tests.support.files import flip_in_chunk
from tests.support.steps import write_steps
from tests.support.waiting import in_background, wait_until
from tests.support.web import WebServer

DOCS = Path(__file__).parents[3] / "docs" / "metrics.md"


def test_figures_match_what_was_done(web, store):
    before = web.scrape()
    table = store.create_table("train", 150)
    write_steps(table, 0, 200)
    for _ in range(5):
        table.sample(4, 20, context=1)
    with pytest.raises(replaysvc.NotEnoughData):
        table.sample(1, 151, timeout=0)
    after = web.scrape()

    expected = {"steps": 150, "capacity_steps": 150, "inserted_steps_total": 200, "sampled_steps_total": 400}
    expected |= {"batches_total": 5, "replay_ratio": 2, "damaged_files_total": 0}
    assert {name: after[f"replaysvc_{name}", "train"] for name in expected} == expected
    for name in ("disk_bytes", "fsync_seconds_count", "fsync_seconds_sum"):
        assert after[f"replaysvc_{name}", "train"] > 0
    assert after["replaysvc_ready",] == 1
    assert 0 < after["replaysvc_disk_free_bytes",] <= after["replaysvc_disk_size_bytes",]

    def grown(*key):
        return after[key] - before.get(key, 0)

    assert grown("replaysvc_requests_total", "Sample", "ok") == 5
    refused = grown("replaysvc_requests_total", "Sample", "NotEnoughData")
    assert refused >= 1
    assert grown("replaysvc_request_seconds_count", "Sample") == 5 + refused
    assert grown("replaysvc_request_seconds_sum", "Sample") > 0


def test_waits_on_the_limiter_show_while_they_last(web, store):
    table = store.create_table("paced", 1000, limiter=replaysvc.SamplesPerInsert(2, min_steps=100))
    write_steps(table, 0, 50)
    batch = in_background(table.sample, 1, 10)
    waiting, seconds = ("replaysvc_waiting", "learner", "paced"), "replaysvc_wait_seconds_total"
    wait_until(lambda: web.scrape()[waiting] == 1)
    so_far = web.scrape()[seconds, "the rate limit", "learner", "paced"]
    write_steps(table, 1, 60)
    batch.result(60)
    after = web.scrape()
    assert after[waiting] == 0
    assert after[seconds, "the rate limit", "learner", "paced"] > so_far > 0
    assert after["replaysvc_limiter_ratio", "paced"] == 2


def test_labels_are_bounded(web, store):
    name = 'a "table"\\ with\nodd {characters} é'
    table = store.create_table(name, 1000)
    for worker in range(3):
        with table.writer(f"actor-{worker}") as writer:
            writer.add({"secret_field": 1})
    with pytest.raises(replaysvc.TableNotFound):
        store.table("no-such-table").stats()
    web.request("no-such-path")
    assert web.scrape()["replaysvc_steps", name] == 3
    assert not re.search("actor-|secret_field|no-such", web.request("metrics").text)
    store.delete_table(name)
    assert not any(name in key for key in web.scrape())


def test_the_docs_list_exactly_the_metrics(web, store):
    served = set(re.findall(r"^# TYPE (replaysvc\w+)", web.request("metrics").text, re.MULTILINE))
    write_steps(store.create_table("train", 10), 0, 10)
    assert served == set(re.findall(r"^\| `(replaysvc\w+)`", DOCS.read_text(), re.MULTILINE))


def test_openmetrics_is_served_to_those_who_ask(web):
    reply = web.request("metrics", headers={"Accept": "application/openmetrics-text; version=1.0.0"})
    assert reply.text.endswith("# EOF\n")


def test_damage_is_counted_and_the_page_goes_on(tmp_path):
    with WebServer(tmp_path / "data") as server:
        with replaysvc.connect(server.address, timeout=60) as store:
            write_steps(store.create_table("train", 1000, chunk_size=100), 0, 300)
        assert server.stop() == 0
        server.start()
        flip_in_chunk(server.data, 0, 100, 0)
        window = server.api("window", table="train", stream=0, start=120, length=50)
        scraped = server.scrape()
        assert (window["start"], window["stop"]) == (50, 100)
        assert scraped["replaysvc_damaged_files_total", "train"] == 1
        assert scraped["replaysvc_lost_steps_total", "train"] == 100
        assert server.api("table", table="train")["workers"][0]["idle_seconds"] is None

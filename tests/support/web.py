"""A server with `--http`, and plain requests to it."""

import json
import re
import urllib.error
import urllib.parse
import urllib.request
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import ServerProcess


class Reply(NamedTuple):
    status: int
    headers: dict
    text: str


class WebServer(ServerProcess):
    def __init__(self, data, *flags, **options):
        super().__init__(data, "--http", "127.0.0.1:0", *flags, **options)

    @property
    def url(self):
        return re.findall(r"web page at (\S+)", self.log)[-1]

    def request(self, path, **options):
        return request(self.url + path, **options)

    def api(self, path, status=200, **query):
        reply = self.request(f"api/{path}?{urllib.parse.urlencode(query)}")
        assert reply.status == status, reply.text
        return json.loads(reply.text)

    def scrape(self):
        """Each sample's value, by its name and the values of its labels in the order of their names."""
        families = text_string_to_metric_families(self.request("metrics").text)
        return {
            (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
            for family in families
            for sample in family.samples
        }


def request(url, *, headers=None, method="GET", tls=None):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )
    try:
        reply = opener.open(urllib.request.Request(url, headers=headers or {}, method=method), timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return Reply(reply.status, reply.headers, reply.read().decode())

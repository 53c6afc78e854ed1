"""`/metrics`, as Prometheus's own parser reads it."""

import json
import re
from urllib.request import Request, urlopen

import pytest
from conftest import MODEL, ROOT
from plain import HOSTILE, KEYS, call, ok, prompt, wait_for
from prometheus_client.parser import text_string_to_metric_families

LOAD = {"vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"}


@pytest.fixture(scope="module")
def url(start_server, wasm):
    url = start_server(*KEYS, "--max-loaded-models=1", "--max-batch-size=1", "--memory=2GiB")
    for name in ["red.rogue", "rogue"]:
        ok(url, "PUT", f"/plugins/{name}?step_ms=100", (wasm / "rogue_filter.wasm").read_bytes())
    return url


class Scrape:
    def __init__(self, url, key="admin"):
        status, text = call(url, "GET", "/metrics", key=key)
        assert status == 200, text
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        name = name if name in LOAD else f"bulkhead_{name}"
        return sum(s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items())

    def values(self, label):
        return {sample.labels[label] for sample in self.samples if label in sample.labels}


def open_stream(url, **fields):
    """The reply is larger than the socket's buffers, so the request runs until it is read or closed."""
    parameters = {"max_new_tokens": 8000, "top_n_tokens": 20}
    body = json.dumps(prompt(parameters=parameters, **fields)).encode()
    return urlopen(Request(f"{url}/generate_stream", body, {"authorization": "Bearer user"}))


def rogue(name="rogue", **params):
    return [{"name": name, "params": params}]


def test_a_scraper_with_no_key_gets_what_the_endpoint_picker_needs(url):
    with urlopen(f"{url}/metrics") as reply:
        assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    before = Scrape(url, key=None)
    # It reads a series that has no type as 0.
    types = {family.name: family.type for family in before.families}
    assert types == dict.fromkeys([*LOAD, "vllm:cache_config_info"], "gauge")
    *load, cache = before.samples
    assert [(sample.labels, sample.value) for sample in load] == [({}, 0)] * 3

    assert cache.value == 1 and cache.labels["block_size"] == "32"
    # A page of SmolLM2 has keys and values for 30 layers of three heads, each of 64 numbers in f16.
    page_bytes = 32 * 2 * 30 * 3 * 64 * 2
    spare_bytes = (2 << 30) - ok(url, "GET", "/status")["memory"]["weights"]
    assert 0.9 * spare_bytes < int(cache.labels["num_gpu_blocks"]) * page_bytes <= spare_bytes

    with open_stream(url):
        busy = Scrape(url, key=None)
        assert busy("vllm:num_requests_running") == 1 and 0 < busy("vllm:kv_cache_usage_perc") < 1
    wait_for(lambda: Scrape(url, key=None).samples == before.samples)
    assert call(url, "GET", "/metrics", key="wrong")[0] == 401


def test_requests_tokens_and_latencies_add_up(url):
    before = Scrape(url)
    for _ in range(2):
        ok(url, "POST", "/generate", prompt(" hello" * 100, tokens=5))
    after = Scrape(url)

    def added(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert added("http_requests_total", method="POST", route="/generate", status="200") == 2
    assert added("generations_total", model="s", finish="length") == 2
    assert added("tokens_total", kind="generated") == 10
    assert 0 < added("tokens_total", kind="cached") == 200 - added("tokens_total", kind="prefilled")
    timers = ["queue", "time_to_first_token", "time_between_tokens", "request_duration"]
    assert [added(f"{timer}_seconds_count", model="s") for timer in timers] == [2, 2, 8, 2]
    queue, first, between, whole = (added(f"{timer}_seconds_sum") for timer in timers)
    assert 0 < queue < first < first + between < whole

    memory = ok(url, "GET", "/status")["memory"]
    assert after("memory_budget_bytes", device="host") == memory["budget"] == 2 << 30
    assert after("memory_bytes", kind="weights") == memory["weights"] == after("model_bytes", model="s")


def test_a_plugins_failures_are_counted_by_cause(url):
    causes = {"loop": "time", "panic": "trap", "recurse": "trap", "fail": "error", "nan-bias": "output"}
    for act, cause in causes.items():
        before = Scrape(url)
        assert call(url, "POST", "/generate", prompt(filters=rogue(do=act)))[0] == 424
        after = Scrape(url)
        for labels in [{}, {"cause": cause}]:
            counts = [scrape("plugin_failures_total", plugin="rogue", **labels) for scrape in [before, after]]
            assert counts[1] == counts[0] + 1, act

    # It is the caller who fails here.
    assert call(url, "POST", "/generate", prompt(filters=rogue(do="no such act")))[0] == 422
    assert call(url, "POST", "/generate", prompt(filters=rogue(do="fail", **{"in": "finish"})))[0] == 424
    assert call(url, "POST", "/generate", prompt(filters=rogue(do="leak"), tokens=40))[0] == 424
    # No request meets a config that is refused, so its failure is not counted.
    assert call(url, "PUT", "/plugins/rogue/config", {"do": "panic"})[0] == 422
    totals = ok(url, "GET", "/plugins/rogue")["totals"]
    assert totals["failures"] == {"time": 1, "trap": 2, "error": 2, "output": 1, "memory": 1, "init": 0}
    assert totals["instances"] == 8 and totals["cpu_ms"] > 100 and totals["peak_bytes"] > 32 << 20
    assert Scrape(url)("plugin_cpu_seconds_total", plugin="rogue") == pytest.approx(totals["cpu_ms"] / 1000)

    ok(url, "POST", "/generate", prompt(filters=rogue("red.rogue")))
    seen = {key: Scrape(url, key).values("plugin") & {"rogue", "red.rogue"} for key in ["user", "red", "admin"]}
    assert seen == {"user": set(), "red": {"red.rogue"}, "admin": {"rogue", "red.rogue"}}
    ok(url, "DELETE", "/plugins/rogue")
    assert "rogue" not in Scrape(url).values("plugin")


def test_a_cancelled_request_is_counted_and_so_is_its_plugin(url):
    before = Scrape(url)
    open_stream(url, filters=rogue("red.rogue")).close()
    wait_for(lambda: Scrape(url)("cancellations_total") == before("cancellations_total") + 1)
    after = Scrape(url)
    for name, labels in [("generations_total", {"finish": "cancelled"}), ("plugin_instances_total", {})]:
        assert after(name, **labels) == before(name, **labels) + 1
    assert after("plugin_cpu_seconds_total") > before("plugin_cpu_seconds_total")
    for name in ["request_duration_seconds_count", "plugin_failures_total"]:
        assert after(name) == before(name)


def test_labels_are_escaped_and_callers_cannot_add_any(url):
    ok(url, "PUT", f"/models/{HOSTILE}", {"source": MODEL, "dtype": "f16"})
    ok(url, "POST", "/generate", prompt(model=HOSTILE))
    scrape = Scrape(url)
    assert scrape.values("model") == {"s", HOSTILE}
    assert scrape("model_loads_total", model=HOSTILE) == scrape("model_evictions_total", model="s") == 1

    def invent(word):
        for method, path in [("GET", f"/{word}"), ("GET", f"/models/{word}"), (word.upper(), "/generate")]:
            assert call(url, method, path)[0] in (404, 405)
        for fields in [{"model": word}, {"filters": rogue(word)}]:
            assert call(url, "POST", "/generate", prompt(**fields))[0] == 404
        return [(sample.name, sample.labels) for sample in Scrape(url).samples]

    invent("one")
    assert invent("two") == invent("three")
    ok(url, "DELETE", f"/models/{HOSTILE}")
    assert Scrape(url).values("model") == {"s"}


def test_the_manual_lists_every_series(url):
    ok(url, "POST", "/generate", prompt(filters=rogue("red.rogue")))
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/operating.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"`(.*?)`", " ".join(rows)))
    for family in Scrape(url).families:
        suffix = "_total" if family.type == "counter" else ""
        assert family.name.removeprefix("bulkhead_") + suffix in listed

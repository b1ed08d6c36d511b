import json

from prometheus_client.parser import text_string_to_metric_families
from support.servers import in_process, user, wait_until

from warmlm.inference import loop

SCRAPER = "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2"


def test_json_and_prometheus_count_the_same_and_hold_no_text(tiny):
    with in_process(tiny()) as client:
        replies = [client.chat(messages=[user("my secret")], max_tokens=3, ignore_eos=True) for _ in range(34)]
        plain, scraped = client.send("GET", "/metrics"), client.send("GET", "/metrics", headers={"Accept": SCRAPER})
        assert client.send("GET", "/metrics", headers={"Accept": "application/json, text/plain, */*"}).data[:1] == b"{"
    figures, cached = json.loads(plain.data), 33 * (replies[0]["usage"]["prompt_tokens"] - 1)
    assert (figures["request_count"], figures["total_tokens"], figures["mode"]) == (34, 102, "lookup")
    assert figures["tokens"]["cached"] == cached and figures["avg_tokens_per_sec"] > 0
    assert [each["tokens"] for each in figures["recent_requests"]] == [3] * 32
    assert {"timestamp", "time_sec", "tok_s"} <= figures["recent_requests"][0].keys()
    assert 0 < figures["cache"]["memory_bytes"] < figures["memory"]["resident_bytes"] < figures["memory"]["limit_bytes"]
    families = {family.name: family for family in text_string_to_metric_families(scraped.data.decode())}
    assert families["warmlm_cached_tokens"].samples[0].value == cached
    assert {each.labels["outcome"]: each.value for each in families["warmlm_requests"].samples}["done"] == 34
    for name in ("request", "first_token", "token"):
        *buckets, total, count = (sample.value for sample in families[f"warmlm_{name}_seconds"].samples)
        assert buckets == sorted(buckets) and buckets[-1] == count == 34 and total > 0
    assert b"secret" not in plain.data + scraped.data


def test_metrics_are_served_while_the_model_loads(tiny):
    with in_process(tiny(), start=False) as client:
        assert client.get("/metrics")["request_count"] == 0


def test_a_stuck_step_turns_health_to_503_until_it_ends(tiny, script, monkeypatch):
    with in_process(tiny()) as client:
        monkeypatch.setattr(loop, "STUCK_SECONDS", 0.3)
        script.delay = 1.5
        with client.opened(max_tokens=1) as chunks:
            wait_until(lambda: client.send("GET", "/health").status == 503, 5)
            assert client.get("/health")["status"] == "stuck" and "one step" in client.chat(503)["error"]["message"]
            script.delay = 0
            list(chunks)
        wait_until(lambda: client.send("GET", "/health").status == 200, 5)

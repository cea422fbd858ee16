import pickle

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from serve.telemetry import scrape


def test_a_scrape_leaves_nothing_in_the_next(monkeypatch):
    """prometheus_client's `python_info` is one object, which every scrape is handed."""

    def metrics_of(replica):
        monkeypatch.setattr(scrape, "_labels", {"application": "chat", "replica": replica})
        return scrape.own_metrics()

    for _ in range(3):
        other = pickle.loads(pickle.dumps(metrics_of("other")))
        text = generate_latest(scrape._Merged([metrics_of("own"), other])).decode()
        (info,) = (f for f in text_string_to_metric_families(text) if f.name == "python_info")
        assert [sample.labels["replica"] for sample in info.samples] == ["own", "other"]
    assert b"replica=" not in generate_latest()

"""The endpoint's figures for Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """No label holds anything that a client chose, so their number is bounded."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="graphshard", registry=self.registry)
        gauge = partial(Gauge, namespace="graphshard", registry=self.registry)
        histogram = partial(Histogram, namespace="graphshard", registry=self.registry)

        self.requests = counter("requests", "Requests that were answered.", ["path", "status"])
        self.seconds = histogram("request_seconds", "From the headers to the reply.", ["path"], buckets=_SECONDS)
        self.batch_size = histogram("batch_requests", "Requests that were scored together.", buckets=_BATCH_SIZES)
        self.queue = gauge("queued_requests", "Requests that count towards --max-queue.")
        self.predictions = counter("predictions", "Rows of predictions.")
        self.skipped = counter("skipped_ids", "Unknown IDs that were left out.")
        self.kept_rows = gauge("kept_rows", "Rows that count towards --max-kept.")
        self.reloads = counter("reloads", "Reloads that have ended.", ["result"])
        self.reload_failed = gauge("last_reload_failed", "1 if the last reload failed, so that an older model answers.")

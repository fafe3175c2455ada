"""Sync reports as Prometheus metrics. Needs `prometheus-client`."""

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

from fp8sync.bridge.report import SyncReport

_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    """Counts syncs in a Prometheus registry. Call `observe` with each report, on one trainer rank."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        self._seconds = Histogram("fp8sync_seconds", "Time per phase", ["phase"], buckets=_BUCKETS, registry=registry)
        self._version = Gauge("fp8sync_version", "The version last committed", ["engine"], registry=registry)
        self._bytes = Counter("fp8sync_bytes", "Payload received", ["engine"], registry=registry)
        self._failures = Counter("fp8sync_failures", "Syncs that left the engine behind", ["engine"], registry=registry)

    def observe(self, report: SyncReport) -> None:
        for phase, seconds in {**report.phases, "total": report.seconds}.items():
            self._seconds.labels(phase).observe(seconds)
        for engine in report.engines:
            self._bytes.labels(engine.name).inc(engine.bytes_received)
            # Adding 0 makes the series exist before the first failure.
            self._failures.labels(engine.name).inc(0 if engine.error is None else 1)
            if engine.version is not None:
                self._version.labels(engine.name).set(engine.version)

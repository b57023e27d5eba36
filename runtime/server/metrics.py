"""What `/metrics` shows Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bringup.runtime.engine import Engine

SECONDS = [0.005 * 2**power for power in range(17)]


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, CollectorRegistry()
        self._registry.register(self)
        self.responses = Counter(
            "bringup_responses", "By HTTP status", ["status"], registry=self._registry
        )
        self.first_token = self._histogram("time_to_first_token", "Of streamed requests")
        self.latency = self._histogram("request", "Of requests that generate")

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        yield GaugeMetricFamily("bringup_prompts", "Running or waiting", engine.unfinished)
        yield CounterMetricFamily("bringup_prompt_tokens", "Submitted", engine.prompt_tokens)
        yield CounterMetricFamily("bringup_generated_tokens", "Sent on", engine.generated_tokens)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"bringup_{name}_seconds", meaning, buckets=SECONDS, registry=self._registry
        )

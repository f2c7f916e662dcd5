"""The servers' counters as Prometheus metrics. Each scrape asks the servers anew."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import click
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loader_protocol.text import printable
from loader_server.cli.status.poll import Poll
from loader_server.errors import ServerError

_PREFIX = "loader_server_"

# A name that ends in _total is a counter. Then come the report's field and the description.
_OF_SERVERS = [
    ("ready", "ready", "1 once the server takes trainers."),
    ("loaders", "loaders", "Worker processes."),
    ("restarts_total", "restarts", "Workers that were replaced."),
    ("busy_seconds_total", "busy", "Time that workers spent on samples."),
    ("cpu_seconds_total", "cpu", "The part of the busy time spent computing."),
    ("made_total", "made", "Samples made."),
    ("delivered_total", "delivered", "Samples sent to trainers."),
    ("cache_bytes", "cache.used", "The memory cache's size."),
    ("cache_limit_bytes", "cache.limit", "The memory cache's limit."),
    ("cache_hits_total", "cache.hits", "Images taken from the memory cache."),
    ("cache_misses_total", "cache.misses", "Images that the memory cache lacked."),
    ("disk_bytes", "cache.disk_used", "The disk cache's size."),
    ("disk_limit_bytes", "cache.disk_limit", "The disk cache's limit."),
    ("disk_hits_total", "cache.disk_hits", "Images taken from the disk cache."),
    ("disk_read_bytes_total", "cache.disk_read", "Bytes read from the disk cache."),
    ("tile_hits_total", "cache.disk_hits", "Another name for disk_hits_total."),
    ("window_bytes", "window_used", "Finished samples kept for other trainers."),
    ("window_limit_bytes", "window_limit", "The window's limit."),
]
_OF_DATASETS = [
    ("dataset_samples", "size", "Samples in the dataset."),
    ("dataset_bad_samples", "bad", "Samples that cannot be made."),
]
_OF_TRAINERS = [
    ("trainer_epoch", "epoch", "The epoch that the trainer is in."),
    ("trainer_delivered_total", "delivered", "Samples sent to the trainer."),
    ("trainer_reused_total", "shared", "Those that were made for another request."),
    ("trainer_waited_seconds_total", "waited", "Time that the trainer waited for batches."),
]
_OF_PROFILES = [
    ("sped_up_calls_total", "sped_up", "Library calls in the user's Dataset that took a faster way."),
    ("function_seconds_total", "seconds", "The workers' time in each function of the user's Dataset."),
]


@dataclass(eq=False)
class _Reports(Collector):
    poll: Callable[[], Poll]

    def collect(self) -> Iterator[Metric]:
        polled = self.poll()
        up = GaugeMetricFamily(f"{_PREFIX}up", "1 if the server answers.", labels=["server"])
        for address in [*polled.reports, *polled.silent]:
            up.add_metric([printable(address)], address in polled.reports)
        yield up
        reports = polled.reports.items()
        yield from _families(_OF_SERVERS, ["server"], [([at], report) for at, report in reports])
        datasets = [([at, each.name], each) for at, report in reports for each in report.datasets]
        yield from _families(_OF_DATASETS, ["server", "dataset"], datasets)
        trainers = [
            ([at, each.dataset, each.name], each) for at, report in reports for each in report.trainers
        ]
        yield from _families(_OF_TRAINERS, ["server", "dataset", "trainer"], trainers)
        for metric, field, description in _OF_PROFILES:
            family = CounterMetricFamily(
                _PREFIX + metric, description, labels=["server", "dataset", "function"]
            )
            for at, report in reports:
                for dataset, profile in report.profiles.items():
                    for function, value in getattr(profile, field).items():
                        family.add_metric(list(map(printable, (at, dataset, function))), value)
            yield family


def _families(
    table: list[tuple[str, str, str]], labels: list[str], rows: list[tuple[list[str], Any]]
) -> Iterator[Metric]:
    for name, field, description in table:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(_PREFIX + name, description, labels=labels)
        for values, row in rows:
            value = attrgetter(field)(row)
            family.add_metric(list(map(printable, values)), len(value) if isinstance(value, list) else value)
        yield family


def serve_metrics(where: str, poll: Callable[[], Poll]) -> str:
    """Serve at PORT or HOST:PORT on a background thread, and give the URL."""
    found = re.fullmatch(r"(?:(.*):)?(\d{1,5})", where)
    if not found or (port := int(found[2])) > 65535:
        raise click.UsageError(f"--prometheus takes PORT or HOST:PORT, not {where!r}.")
    host, registry = found[1] or "127.0.0.1", CollectorRegistry()
    registry.register(_Reports(poll))
    try:
        server, _ = start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise ServerError(f"Cannot serve metrics on {host}:{port}: {error.strerror}.") from None
    return f"http://{host}:{server.server_port}/metrics"

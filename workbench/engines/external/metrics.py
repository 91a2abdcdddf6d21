"""Parse a server's Prometheus page into Gauges."""

import time
from collections import defaultdict
from math import isfinite
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families

from workbench.engines.external.dialects import Dialect
from workbench.types.records import Gauges


def read_gauges(page: str, dialect: Dialect) -> Gauges:
    names = tuple(dialect.metrics.values())
    # Most of a page is histograms, and parsing them would take the kernel's time every second.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(names))
    samples = defaultdict(list)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if isfinite(sample.value):
                samples[sample.name].append(sample.value)
    values = {
        gauge: fmean(samples[name]) if gauge == "kv_usage" else sum(samples[name])
        for gauge, name in dialect.metrics.items()
        if name in samples
    }
    return Gauges(time=time.time(), **values)

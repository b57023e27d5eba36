"""A run's figures, under the names and definitions of `vllm bench serve`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bringup.pipeline.bench.client import Trace

SPREADS = ("output_throughput", "median_ttft_ms", "median_tpot_ms")


def summarize(traces: Sequence[Trace], limits_ms: Mapping[str, float] = {}) -> dict[str, Any]:
    start = min(trace.start for trace in traces)
    duration = max(trace.end for trace in traces) - start + min(t.arrival for t in traces)
    inputs = sum(trace.input_tokens for trace in traces)
    outputs = sum(trace.output_tokens for trace in traces)
    each = [_latencies(trace) for trace in traces]
    seconds = {
        "ttft": [own["ttft"] for own in each],
        "tpot": [own["tpot"] for own, t in zip(each, traces, strict=True) if t.output_tokens > 1],
        "itl": np.concatenate([np.diff(trace.chunks) for trace in traces]).tolist(),
        "e2el": [own["e2el"] for own in each],
    }
    good = sum(all(1000 * own[name] <= ms for name, ms in limits_ms.items()) for own in each)
    result = {
        "duration": duration,
        "completed": len(traces),
        "failed": 0,  # a failed request fails the whole run
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(traces) / duration,
        "request_goodput": good / duration if limits_ms else None,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        **_peaks(traces, start),
    }
    for name, values in seconds.items():
        ms = 1000 * np.array(values or [0.0])
        result[f"mean_{name}_ms"] = float(ms.mean())
        result[f"median_{name}_ms"] = float(np.median(ms))
        result[f"std_{name}_ms"] = float(ms.std())
        result[f"p99_{name}_ms"] = float(np.percentile(ms, 99))
    return result | {"latencies": seconds["e2el"], "queue_times": [t.queued for t in traces]}


def _latencies(trace: Trace) -> dict[str, float]:
    first, last, later_tokens = trace.chunks[0], trace.chunks[-1], trace.output_tokens - 1
    tpot = (last - first) / later_tokens if later_tokens else 0.0
    return {"ttft": first - trace.start, "tpot": tpot, "e2el": last - trace.start}


def _peaks(traces: Sequence[Trace], start: float) -> dict[str, float]:
    """The fullest of the 1-second buckets that begin at `start`."""
    buckets = int(max(trace.chunks[-1] for trace in traces) - start) + 1
    tokens, requests = np.zeros(buckets), np.zeros(buckets, int)
    for trace in traces:
        arrivals = (np.array(trace.chunks) - start).astype(int)
        np.add.at(tokens, arrivals, trace.output_tokens / len(arrivals))
        requests[int(trace.start - start) : arrivals[-1] + 1] += 1
    return {
        "max_output_tokens_per_s": float(tokens.max()),
        "max_concurrent_requests": int(requests.max()),
    }


def median_run(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The run of median output throughput (the slower of two), with the spread over all runs."""
    rates = [run["output_throughput"] for run in runs]
    median = runs[rates.index(sorted(rates)[(len(rates) - 1) // 2])]
    spreads = {
        f"{name}_spread": float(np.ptp([run[name] for run in runs])) / median[name]
        for name in SPREADS
        if median.get(name)
    }
    return median | {"output_throughputs": rates} | spreads

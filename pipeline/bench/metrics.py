"""A run's figures, under the names and definitions of `vllm bench serve`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bringup.pipeline.bench.client import Trace


def summarize(traces: Sequence[Trace]) -> dict[str, Any]:
    start = min(trace.start for trace in traces)
    duration = max(trace.end for trace in traces) - start
    inputs = sum(trace.input_tokens for trace in traces)
    outputs = sum(trace.output_tokens for trace in traces)
    seconds = {
        "ttft": [trace.chunks[0] - trace.start for trace in traces],
        "tpot": [
            (trace.chunks[-1] - trace.chunks[0]) / (trace.output_tokens - 1)
            for trace in traces
            if trace.output_tokens > 1
        ],
        "itl": np.concatenate([np.diff(trace.chunks) for trace in traces]).tolist(),
        "e2el": [trace.chunks[-1] - trace.start for trace in traces],
    }
    result = {
        "duration": duration,
        "completed": len(traces),
        "failed": 0,  # a failed request fails the whole run
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(traces) / duration,
        "request_goodput": None,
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
    spread = (max(rates) - min(rates)) / median["output_throughput"]
    return median | {"output_throughputs": rates, "output_throughput_spread": spread}

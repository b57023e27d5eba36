import pytest

from bringup.pipeline.bench.client import Trace
from bringup.pipeline.bench.metrics import median_run, summarize


def test_figures_follow_the_definitions():
    # The first request's five tokens come in three chunks. The second has no TPOT.
    result = summarize(
        [
            Trace(start=10.0, end=11.6, chunks=[10.2, 10.6, 11.4], input_tokens=7, output_tokens=5),
            Trace(start=11.5, end=12.0, chunks=[11.9], input_tokens=3, output_tokens=1),
        ],
        {"ttft": 450, "tpot": 250},
    )
    expected = {
        "duration": 2,
        "request_throughput": 1,
        "request_goodput": 0.5,
        "output_throughput": 3,
        "total_token_throughput": 8,
        "mean_ttft_ms": 300,
        "std_ttft_ms": 100,
        "p99_ttft_ms": 398,
        "mean_tpot_ms": 300,
        "median_itl_ms": 600,
        "mean_e2el_ms": 900,
        "max_output_tokens_per_s": 10 / 3,
        "max_concurrent_requests": 2,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)


def test_the_wait_for_the_first_arrival_counts():
    trace = Trace(arrival=3, start=10, end=11, chunks=[11], output_tokens=1)
    assert summarize([trace])["duration"] == 4


def test_the_median_run_is_reported_whole():
    runs = [{"output_throughput": rate, "run": i} for i, rate in enumerate([90, 120, 100, 110])]
    result = median_run(runs)
    assert (result["run"], result["output_throughput_spread"]) == (2, 0.3)

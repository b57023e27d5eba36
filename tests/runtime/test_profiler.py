import csv
import gzip
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from bringup.errors import InputError
from bringup.kernels.gpu_ops import gpu_ops
from bringup.kernels.table import Table
from bringup.pipeline.bench.profile import TABLE, TRACE
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.stage import Context
from bringup.pipeline.stages.bench import Bench
from bringup.runtime.engine import Engine
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.layers.builder import Builder
from bringup.runtime.memory import weight_bytes
from bringup.runtime.model import Model
from bringup.runtime.models import describe
from bringup.runtime.parallel.exchange import Exchange
from bringup.runtime.profiler import STEPS, Span, own_times, spans_of
from bringup.runtime.traffic import LIBRARY_GEMMS, Step, bytes_read
from tests.checkpoints import DEEPSEEK_V3, FP8, GPT_OSS_20B, QWEN_35B
from tests.kernels.compile_all import META, AbsentWeights, defined_kernels
from tests.kernels.harness import DEVICE, GPU
from tests.runtime.test_rank import config_of


def test_a_kernel_that_starts_early_is_not_charged_for_waiting():
    spans = [Span("a", 0, 10), Span("b", 2, 13), Span("a", 20, 21)]
    assert own_times(spans) == {"a": 11, "b": 3}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 50), st.integers(1, 20))))
def test_each_busy_moment_is_charged_once(kernels):
    spans = [Span(name, start, start + length) for name, start, length in kernels]
    busy = {moment for _, start, end in spans for moment in range(start, end)}
    assert all(time >= 0 for time in own_times(spans).values())
    assert own_times(spans).total() == len(busy)


def test_a_gpu_is_charged_for_its_kernels_alone():
    host = FunctionEvent(1, "cudaGraphLaunch", 0, 0, 9)
    on_gpu = {"thread": 0, "start_us": 2, "end_us": 5, "device_type": DeviceType.CUDA}
    mark = FunctionEvent(2, "nccl:all_to_all", **on_gpu, is_user_annotation=True)
    gemm = FunctionEvent(3, "nvjet_tst_64x8", **on_gpu)
    assert spans_of([host, mark, gemm], on_gpu=True) == [Span(LIBRARY_GEMMS, 2, 5)]
    with pytest.raises(InputError, match="saw no kernels"):
        spans_of([host], on_gpu=True)


def absent(sizes, formats):
    exchange = Exchange(Placement.in_order(len(sizes.moe_layers), sizes.moe.experts, 1))
    ops = gpu_ops(Table())
    build = Builder(sizes, AbsentWeights(formats), ops, exchange, META, torch.bfloat16, 64)
    return Model(build, lambda done, total: None)


@pytest.mark.parametrize("config", [QWEN_35B, DEEPSEEK_V3], ids=["qwen", "deepseek"])
def test_a_step_that_uses_every_expert_reads_all_weights_but_the_embedding(config):
    sizes = describe(config).first_layers(4)
    read = bytes_read(absent(sizes, FP8), [Step([], len(sizes.moe_layers) * sizes.moe.experts)])
    held = weight_bytes(sizes, FP8, sizes.moe.experts, "cuda", "bfloat16")
    assert read.total() == pytest.approx(held - 2 * sizes.vocab_size * sizes.hidden_size, rel=1e-3)
    assert set(read) <= {LIBRARY_GEMMS, *(kernel.__name__ for kernel in defined_kernels())}


def test_a_sliding_layer_reads_only_its_window():
    model = absent(describe(GPT_OSS_20B).first_layers(2), {})
    read = bytes_read(model, [Step([100, 1000], active_slots=0)])
    assert read["_decode"] == (100 + 128 + 100 + 1000) * 2 * 8 * 64 * 2
    assert read["_gate_up"] == 0


def test_bench_leaves_a_trace_and_a_table_that_adds_up(granite, tmp_path):
    config = config_of(granite.fused, device=DEVICE.type, dtype="bfloat16", ranks=1 if GPU else 2)
    setup = SimpleNamespace(name="tiny", architecture=config.model.architecture, max_length=600)
    vars(setup).update(random_weights=False, engine=EngineSettings())
    bench = Bench(4, 4, output_tokens=4 * STEPS, repeats=1, warmup_requests=0, profile=True)
    said = []
    with Engine(config) as engine:
        context = Context(setup, tmp_path, {}, lambda *_: None, said.append, lambda: engine)
        metrics = bench.run(context)
        assert "profile/step_us" not in replace(bench, requests=1, output_tokens=1).run(context)
    assert "no profile" in said[-1]
    assert json.loads(gzip.decompress((tmp_path / TRACE).read_bytes()))["traceEvents"]
    whole, *rows = csv.DictReader((tmp_path / TABLE).read_text().splitlines())
    assert float(whole["us"]) == pytest.approx(metrics["profile/step_us"], abs=0.001)
    assert sum(float(row["us"]) for row in rows) == pytest.approx(float(whole["us"]), abs=0.1)
    calls = {row["kernel"]: float(row["calls"]) for row in rows}
    assert calls["_route" if GPU else "aten::argsort"] == 2  # once in each layer
    assert metrics["profile/share_of_floor"] > 0

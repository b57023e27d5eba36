"""Callers, kernels and references agree on their arguments. Nothing is compiled or run."""

import ast
import inspect
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import pytest
from torch.utils._pytree import tree_map

import bringup
from bringup.kernels import launch
from bringup.kernels.norm import gpu as norm
from bringup.kernels.ops import REFERENCE
from bringup.runtime.inputs import Shape
from bringup.runtime.models import describe
from tests.checkpoints import DEEPSEEK_V3, GPT_OSS_20B, qwen3_5_config
from tests.kernels.compile_all import defined_kernels, launch_everything, launch_steps, runner_of
from tests.kernels.harness import TRITON

OPTIONS = {"grid", "warmup", "launch_pdl", "num_warps", "num_stages", "maxnreg"}


@pytest.fixture
def launches(monkeypatch):
    """Binds each launch's arguments to the kernel's signature, in place of running it."""
    seen = []

    def bind(kernel, *args, **keywords):
        signature = inspect.signature(kernel.fn)
        bound = signature.bind(*args, **{k: v for k, v in keywords.items() if k not in OPTIONS})
        for name in list(bound.arguments)[: len(args)]:
            # Positional arguments that have slipped by one put a tensor in a number's place.
            value = bound.arguments[name]
            assert "constexpr" not in str(signature.parameters[name].annotation), (kernel, name)
            assert isinstance(value, int | float) == name.islower(), (kernel, name)
        kinds = tree_map(lambda value: getattr(value, "dtype", type(value)), args)
        seen.append((kernel, keywords | {"kinds": kinds}))

    for kernel in defined_kernels():
        monkeypatch.setattr(kernel, "run", partial(bind, kernel))
    monkeypatch.setattr(launch, "_can_launch_early", lambda: True)
    return seen


def parameters(op):
    """Those that a caller must give."""
    listed = inspect.signature(op).parameters.values()
    return [each.name for each in listed if each.default is each.empty]


def mismatched_ops(ops):
    names = [field.name for field in fields(ops) if field.name != "name"]
    return [n for n in names if parameters(getattr(ops, n)) != parameters(getattr(REFERENCE, n))]


def test_the_real_call_path_fits_every_kernel(launches):
    launch_everything()
    assert {kernel for kernel, _ in launches} == set(defined_kernels())


@pytest.mark.parametrize(
    ("config", "formats"),
    [
        (qwen3_5_config(2048, 12, 16, 32, experts=16, top_k=8, width=512), ("nvfp4", "fp8")),
        (GPT_OSS_20B, ("mxfp4", "bf16")),
        (DEEPSEEK_V3 | {"n_routed_experts": 16}, ("fp8", "fp8")),
    ],
)
def test_a_thinned_model_launches_all_that_the_whole_does(config, formats, launches):
    def launched(runner):
        launches.clear()
        launch_steps(runner, [Shape(128, 64, 8, 10, 64)])
        return {(kernel, *keywords.items()) for kernel, keywords in launches}

    whole = runner_of(describe(config).first_layers(8), *formats, 1)
    assert launched(thin := whole.thinned()) == launched(whole)
    assert (len(thin.model.blocks), len(whole.model.blocks)) == (4, 8)


def test_each_op_takes_what_its_reference_takes():
    assert mismatched_ops(TRITON) == []


def test_a_parameter_added_to_a_kernel_alone_is_caught(launches, monkeypatch):
    signature = inspect.signature(norm._add_norm.fn)
    bias = inspect.Parameter("Bias", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    grown = signature.replace(parameters=[bias, *signature.parameters.values()])
    monkeypatch.setattr(norm._add_norm.fn, "__signature__", grown, raising=False)
    with pytest.raises(TypeError, match="missing a required argument"):
        launch_everything()


def test_a_parameter_added_to_an_op_alone_is_caught():
    assert mismatched_ops(replace(TRITON, sample=lambda logits, draws, bias: None)) == ["sample"]


def test_only_small_grids_launch_early(launches):
    for programs in launch.MOST_EARLY_PROGRAMS, launch.MOST_EARLY_PROGRAMS + 1:
        constants = {"TERMS": (), "HIDDEN": 1, "GROUPS": 1}
        launch.launch(norm._add_norm, (1, programs), *[None] * 7, 1.0, 1.0, **constants)
    assert [keywords["launch_pdl"] for _, keywords in launches] == [True, False]


def direct_launches(source):
    """`kernel[grid](...)`, `kernel.run(grid=...)`, or any say in `launch_pdl`."""
    tree = ast.parse(source)
    jitted = {
        node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and "triton.jit" in ast.unparse(node)
    } | {kernel.__name__ for kernel in defined_kernels()}
    return [
        ast.unparse(node)
        for node in ast.walk(tree)
        if (isinstance(node, ast.keyword) and node.arg in ("grid", "launch_pdl"))
        or (isinstance(node, ast.Subscript) and ast.unparse(node.value).split(".")[-1] in jitted)
    ]


def test_every_launch_goes_through_the_helper():
    for folder in "kernels", "runtime", "pipeline":
        for file in (Path(bringup.__file__).parent / folder).rglob("*.py"):
            if not file.samefile(launch.__file__):
                assert direct_launches(file.read_text()) == [], file


@pytest.mark.parametrize(
    "source",
    ["@triton.jit\ndef _new(): ...\n_new[(1,)]()", "gpu._route[grid](x)", "k.run(x, grid=(1,))"],
)
def test_a_launch_that_goes_around_it_is_caught(source):
    assert direct_launches(source)


def test_every_kernel_waits_for_its_inputs_first():
    for kernel in defined_kernels():
        (function,) = ast.parse(inspect.getsource(kernel.fn)).body
        first = function.body[bool(ast.get_docstring(function))]
        assert ast.unparse(first) == "await_inputs(PDL)", kernel

"""Reads expert load as SGLang and TensorRT-LLM dump it."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from bringup.errors import InputError
from bringup.runtime.eplb.reading import in_layer_order, length, numbers, read_sglang, unreadable


def read_halves(path: Path, layers: range, experts: int) -> np.ndarray:
    """[2, layers, experts] tokens in the earlier and the later steps. One step leaves no later.

    Neighbouring steps decode the same sequences, so alternating would not hold anything out.
    """
    if path.suffix == ".safetensors" or path.name == "meta_info.json":
        raise InputError(f"{path} is one part of a TensorRT-LLM dump; give its folder")
    read = _tensorrt_llm_steps if path.is_dir() else _sglang_steps
    steps = [step for step in read(path, layers, experts) if step.any()]
    if not steps:
        raise InputError(f"{path} counts no tokens")
    halves = np.zeros((2, len(layers), experts))
    for index, step in enumerate(steps):
        halves[2 * index // len(steps)] += step
    return halves


def _sglang_steps(path: Path, layers: range, experts: int) -> list[np.ndarray]:
    document = read_sglang(path)
    counts = document.get("logical_count", [])
    if not length(counts):
        hint = "; dump with SGLang's recorder in stat mode" * ("records" in document)
        hint += "; give a placement as eplb.placement" * ("physical_to_logical_map" in document)
        raise InputError(f"{path} has no logical_count list{hint}")
    by_step = length(counts[0]) and any(map(length, counts[0]))
    steps = counts if by_step else [counts]
    return [
        _step(dict(enumerate(step)) if length(step) else {}, layers, experts, path)
        for step in steps
    ]


def _tensorrt_llm_steps(folder: Path, layers: range, experts: int) -> list[np.ndarray]:
    """Each rank has a file of its own tokens, keyed by iteration and layer."""
    files = sorted(folder.glob("rank*.safetensors"))
    if not files:
        raise InputError(f"{folder} is a folder, but has no rank*.safetensors from TensorRT-LLM")
    steps: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((len(layers), experts)))
    for file in files:
        try:
            tensors = load_file(file)
        except (OSError, SafetensorError, TypeError) as error:
            raise unreadable(file, error, "a safetensors file of counts") from None
        iterations: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
        for key, counts in tensors.items():
            if not (match := re.fullmatch(r"(\d+)_(\d+)", key)):
                raise InputError(f"{file} has the key {key!r}; expected ITERATION_LAYER")
            iterations[int(match[1])][int(match[2])] = counts
        for iteration, rows in iterations.items():
            steps[iteration] += _step(rows, layers, experts, f"{file}, iteration {iteration}")
    return [steps[iteration] for iteration in sorted(steps)]


def _step(rows: dict[int, Any], layers: range, experts: int, where: object) -> np.ndarray:
    step = np.zeros((len(layers), experts))
    for layer, row in in_layer_order(rows, layers, where).items():
        at = f"{where}: layer {layer}"
        if length(row) != experts:
            raise InputError(f"{at} has {length(row)} experts, but the model has {experts}")
        step[layers.index(layer)] = numbers(row, 2**63, at, "a count of tokens")
    return step

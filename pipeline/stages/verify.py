"""Compare the runtime with transformers a layer at a time, and name the first block to diverge."""

import math
import resource
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from bringup.errors import InputError, require_at_least
from bringup.pipeline.fit import gib
from bringup.pipeline.machine import host_memory, visible_gpus
from bringup.pipeline.prompts import prompts_file, read_prompts
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Conclusion, Context, Metrics, Stage
from bringup.runtime.architecture import QUANTIZABLE
from bringup.runtime.checkpoint.files import read_config
from bringup.runtime.checkpoint.schemes import MODELOPT_FILE
from bringup.runtime.checkpoint.shards import read_header, shard_files
from bringup.runtime.config import EngineConfig
from bringup.runtime.verify import verdict

BYTES_PER_WEIGHT = 6  # of a layer, at the least: fp32, and what transformers' loader makes it from


@dataclass(frozen=True)
class Verify(Stage):
    needs = "device"
    measures = True
    headline = ("kl", "top_token_agreement", "routing_agreement")

    prompts: str = "sample"  # or a file. They are joined, so that short ones reach far positions
    tokens: int = 1024  # at most, in all
    length: int = 256  # of each sequence that they are cut into
    reference: str | None = None  # a checkpoint folder for transformers, in place of the source
    tolerance: float = 1.0  # multiplies every limit

    def skip(self, setup: Setup) -> str | None:
        return "random weights have no checkpoint to compare with" if setup.random_weights else None

    def check(self, setup: Setup) -> None:
        require_at_least(1, "verify.", self, "tokens", "length")
        if not 0 < self.tolerance < math.inf:
            raise InputError(f"verify.tolerance={self.tolerance} must be above 0, and finite")
        read_prompts(prompts_file(self.prompts))
        folder, config = self._reference(setup), setup.config
        if self.reference:
            config = read_config(folder)
            _require_alike(config, setup.config)
            for file in shard_files(folder):
                read_header(file)
        if _method(config) not in (None, "fp8", "mxfp4") or (folder / MODELOPT_FILE).exists():
            raise InputError(
                f"verify cannot give transformers {self.reference or setup.name}, which is "
                f"quantised with {_method(config) or 'modelopt'}. "
                "Set verify.reference to the folder of its unquantised release"
            )

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        return ("convert",)

    def files(self, setup: Setup) -> Mapping[str, Path]:
        reference = {"reference": self._reference(setup)} if self.reference else {}
        return {"prompts": prompts_file(self.prompts), **reference}

    def depends_on(self, setup: Setup) -> object:
        return setup.source_key, setup.device, setup.engine.dtype, setup.engine.activations

    def fetch(self, setup: Setup) -> None:
        """Nothing to download, but these checks are too slow or too strict for a dry run."""
        from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES

        if (family := setup.config["model_type"]) not in CONFIG_MAPPING_NAMES:
            raise InputError(f"verify needs transformers to have the model_type {family!r}")
        if setup.is_local:
            _require_memory(setup)

    def run(self, context: Context) -> Metrics:
        import torch

        from bringup.runtime.verify.compare import compare

        setup, converted = context.setup, context.inputs.get("convert")
        engine = EngineConfig(
            replace(setup.source, weights=converted or setup.source.weights),
            device=setup.device,
            dtype=setup.engine.dtype,
            activations=setup.engine.activations,
        )
        sequences = self._sequences(setup)
        figures = compare(engine, self._reference(setup), sequences, context.progress)
        limits = self._limits(setup, is_converted=bool(converted))
        figures |= {f"limit/{name}": self.tolerance * limit for name, limit in limits.items()}
        (context.dir / "layers.txt").write_text(verdict.table(figures))
        other_routes = [value for name, value in figures.items() if name.startswith("routing/")]
        totals = {
            "tokens": sum(map(len, sequences)),
            "routing_agreement": 1 - fmean(other_routes),
            "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        }
        if setup.device == "cuda":
            totals["peak_gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return totals | figures

    def conclusion(self, metrics: Metrics) -> Conclusion:
        if over := verdict.divergences(metrics):
            more = f". It is the first of {len(over)} in layers.txt" * (len(over) > 1)
            return Conclusion(f"fail at {verdict.explain(metrics, over[0])}{more}", True)
        text = "pass: KL {kl:.2g}, with {routing_agreement:.1%} of the routes and "
        text += "{top_token_agreement:.1%} of the top tokens alike"
        return Conclusion(text.format(**metrics), False)

    def _reference(self, setup: Setup) -> Path:
        assert isinstance(setup.source.weights, Path)  # or the stage is skipped
        return Path(self.reference).expanduser() if self.reference else setup.source.weights

    def _sequences(self, setup: Setup) -> list[list[int]]:
        from bringup.runtime.query import require_ids
        from bringup.runtime.tokenizer import load_tokenizer

        tokenizer, ids = load_tokenizer(setup.source), list[int]()
        for text in read_prompts(prompts_file(self.prompts)):
            if len(ids) < self.tokens:
                ids += tokenizer.encode(f"{text}\n", add_special_tokens=not ids)
        if not (ids := ids[: self.tokens]):
            raise InputError(f"the tokenizer makes no tokens of verify.prompts={self.prompts}")
        require_ids(ids, setup.architecture.vocab_size)
        length = min(self.length, setup.architecture.max_length)
        return [ids[start : start + length] for start in range(0, len(ids), length)]

    def _limits(self, setup: Setup, is_converted: bool) -> dict[str, float]:
        """Weights that both sides read as they are stored add no error of their own."""
        is_exact = setup.engine.dtype == "float32"
        formats = {}
        if is_converted or self.reference or setup.engine.activations == "stored":
            formats = {kind: format.partition("_")[0] for kind, format in setup.formats.items()}
        elif _method(setup.config) == "fp8" and not is_exact:
            formats = dict.fromkeys(QUANTIZABLE, "fp8")  # their inputs are rounded
        return verdict.limits(formats, "float32" if is_exact else "bf16")


def _method(config: Mapping) -> str | None:
    scheme = config.get("quantization_config")
    return (scheme.get("quant_method") or "an unnamed scheme") if scheme else None


def _require_memory(setup: Setup) -> None:
    model = setup.architecture
    weights = model.layer_weights(model.layer_name(model.layers - 1), model.mixers[-1])
    need = BYTES_PER_WEIGHT * sum(math.prod(weight.shape) for weight in weights)
    memory = visible_gpus()[0].memory if setup.device == "cuda" else host_memory()
    if memory and need > memory:
        raise InputError(
            f"verify needs over {gib(need)} for one layer in fp32, and there are "
            f"{gib(memory)} on {setup.device}"
        )


def _require_alike(theirs: Mapping, ours: Mapping) -> None:
    """Other settings may differ, since that may be the fault."""
    theirs, ours = (config.get("text_config", config) for config in (theirs, ours))
    for key in "model_type", "vocab_size", "hidden_size", "num_experts_per_tok":
        if theirs.get(key) != ours.get(key):
            raise InputError(
                f"verify.reference has {key} {theirs.get(key)}, and the model {ours.get(key)}"
            )
    if theirs.get("num_hidden_layers", 0) < ours["num_hidden_layers"]:
        raise InputError("verify.reference has fewer layers than the model")

"""From a config to the steps of a run, each with its key and what is known of it."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, cast

from bringup.errors import InputError
from bringup.pipeline.cluster.settings import Cluster
from bringup.pipeline.code import Code
from bringup.pipeline.config import Config
from bringup.pipeline.engines import preset
from bringup.pipeline.engines.checks import check_engine
from bringup.pipeline.engines.settings import NATIVE
from bringup.pipeline.machine import Gpu, environment, libraries, visible_gpus
from bringup.pipeline.scoring.protocol import Scoring
from bringup.pipeline.setup import Setup
from bringup.pipeline.source import find_source, stamp_of
from bringup.pipeline.stage import Conclusion, Stage
from bringup.pipeline.store import Manifest, Result, Store, digest
from bringup.runtime.checkpoint.layouts import LAYOUTS
from bringup.runtime.config import EngineConfig, RandomWeights
from bringup.runtime.plugins import FAMILY, STAGE, plugins
from bringup.runtime.tokenizer import read_tokenizer

Status = Literal["planned", "cached", "skipped", "done", "failed"]


@dataclass(eq=False)
class Step:
    name: str
    stage: Stage
    status: Status = "planned"
    note: str = ""  # why it was skipped, or failed
    key: str = ""
    result: Result | None = None  # None if skipped
    inputs: list["Step"] = field(default_factory=list)  # without the skipped ones
    manifest: Manifest | None = None
    files: dict[str, str] = field(default_factory=dict)  # the hashes of those that it reads
    stale: Manifest | None = None  # a result that it was forced to replace

    def read(self) -> Manifest | None:
        assert self.result is not None
        return None if (manifest := self.result.read()) == self.stale else manifest

    def require_same_files(self, setup: Setup, store: Store) -> None:
        for name, path in self.stage.files(setup).items():
            if store.content(path) != self.files[name]:
                raise InputError(f"{path} has changed since the launch; launch again")
        folder, stamp = setup.source.weights, self.stage.reads_weights and setup.source_stamp
        if isinstance(folder, Path) and stamp and stamp_of(folder) != stamp:
            raise InputError(f"{folder} has changed since the launch; launch again")

    @property
    def dir(self) -> Path:
        assert self.result is not None
        return self.result.dir

    @property
    def metrics(self) -> dict[str, float]:
        return self.manifest.metrics if self.manifest else {}

    @property
    def conclusion(self) -> Conclusion | None:
        return self.stage.conclusion(self.metrics) if self.manifest else None

    @property
    def remark(self) -> str:
        return self.conclusion.text if self.conclusion else self.note


@dataclass(frozen=True)
class Plan:
    setup: Setup
    engine: EngineConfig  # before its inputs configure it
    gpus: list[Gpu]
    steps: list[Step]  # inputs first
    download_bytes: int  # of the checkpoint, if the hub's cache lacks it
    code: Code
    cluster: Cluster

    @property
    def pending(self) -> list[Step]:
        return [step for step in self.steps if step.status == "planned"]

    @property
    def needs_download(self) -> bool:
        return self.download_bytes > 0 and bool(self.reading_weights)

    @property
    def reading_weights(self) -> list[Step]:
        reading = [step for step in self.pending if step.stage.reads_weights]
        return [] if self.setup.engine.is_url else reading


def make_plan(config: Config, store: Store, run_name: str) -> Plan:
    gpus, cluster = _gpus(config, store), config.cluster
    source = store.remember(config.model, lambda: find_source(config.model, store))
    longest = source.model.architecture.max_length
    lengths = longest, config.engine.max_length, config.engine.cache_tokens
    setup = Setup(
        name=str(config.model.path),
        config=source.config,
        source=source.model,
        source_key=source.key,
        stored_formats=source.formats,
        quant=config.quant,
        eplb=config.eplb,
        ranks=config.ranks,
        device="cuda" if gpus else "cpu",
        max_length=min(filter(None, lengths)),
        engine=config.engine,
        source_stamp=source.stamp,
        scoring=cast(Scoring, config.sections()["gsm8k"]),
        is_local=cluster.is_local,
    )
    engine = _engine(config, setup)
    check_engine(setup, engine.nodes)
    if setup.ranks > (experts := setup.architecture.moe.experts):
        raise InputError(f"too many ranks: ranks={setup.ranks}, but a layer has {experts} experts")
    calibrated = any(LAYOUTS[format].calibrated for format in setup.formats.values())
    if config.engine.activations == "stored" and (setup.random_weights or not calibrated):
        raise InputError(
            "engine.activations=stored needs a checkpoint with input scales, as quant=nvfp4 makes"
        )
    steps = _steps(config, setup)
    code = store.remember("code", lambda: Code(store.workdir))
    machine = environment(gpus[: setup.ranks]) if cluster.is_local else cluster.hardware()
    measured_on = machine, libraries(), code.hash("bringup/kernels/", "bringup/runtime/")
    family, added_stages = plugins(FAMILY).get(setup.config["model_type"]), plugins(STAGE)
    forced = set(config.force)
    for step in steps:
        stage = step.stage
        if step.status == "skipped":
            continue
        step.files = files = {
            name: store.content(path) for name, path in stage.files(setup).items()
        }
        inputs = {other.name: other.key for other in step.inputs}
        parts = [step.name, stage.version, asdict(stage) | files, inputs, stage.depends_on(setup)]
        parts += (code.hash_of(each) for each in (family, added_stages.get(step.name)) if each)
        if stage.measures or stage.needs == "engine":
            parts.append(measured_on)
        if stage.needs == "engine":
            parts += _engine_key(setup, store, run_name)
        step.key = digest(parts if stage.cacheable else run_name)
        step.result = store.result(step.name, step.key, stage.resumable)
        if step.name in forced or forced & inputs.keys():
            forced.add(step.name)
            step.stale = step.result.read()
        elif manifest := step.result.read():
            step.status, step.manifest = "cached", manifest
    plan = Plan(setup, engine, gpus, steps, source.missing_bytes, code, cluster)
    others = (step for step in plan.reading_weights if step.name != "convert")
    runs_model = any(step.stage.needs != "cpu" for step in others)
    if runs_model and isinstance(folder := setup.source.weights, Path) and not source.missing_bytes:
        # Or a bad one would show only after converting.
        store.remember(["tokenizer", str(folder)], lambda: read_tokenizer(folder))
    return plan


def _engine_key(setup: Setup, store: Store, run_name: str) -> list[object]:
    engine = replace(setup.engine, device=setup.device)
    key = [engine, setup.source_key, setup.formats, setup.ranks, setup.eplb.window_tokens]
    if engine.is_url:  # whatever answers there may have changed
        return [*key, run_name]
    if engine.is_native:
        return [*key, (table := engine.launch_table_file) and store.content(table)]
    tuned = Path(engine.tuned).expanduser().rglob("*.json") if engine.tuned else ()
    installed = preset.installation(engine) or run_name  # one that only the job sees may be new
    return [*key, setup.eplb, installed, store.contents(tuned)]


def _gpus(config: Config, store: Store) -> list[Gpu]:
    if config.engine.device == "cpu" or config.engine.is_url:
        return []
    if not config.cluster.is_local:
        return config.cluster.declared_gpus(config.ranks)
    if not (gpus := store.remember("gpus", visible_gpus)) and config.engine.device == "cuda":
        raise InputError("engine.device=cuda, but nvidia-smi and CUDA_VISIBLE_DEVICES give no GPU")
    return gpus


def _steps(config: Config, setup: Setup) -> list[Step]:
    sections = config.sections()
    engine_inputs = ("convert", "place", *(["tune"] if "tune" in config.stages else []))
    steps: dict[str, Step] = {}

    def add(name: str, *readers: str) -> Step:
        if name not in sections:
            raise InputError(f"the stage {readers[-1]} has the input {name!r}, which is no stage")
        if name in readers:
            raise InputError(f"stages are each other's inputs: {' -> '.join((*readers, name))}")
        if name not in steps:
            step = Step(name, stage := sections[name])
            if reason := _skip(stage, setup):
                step.status, step.note = "skipped", reason
            else:
                stage.check(setup)
                implied = engine_inputs if stage.needs == "engine" else ()
                names = dict.fromkeys((*implied, *stage.inputs(setup)))
                inputs = [add(other, *readers, name) for other in names]
                step.inputs = [other for other in inputs if other.status != "skipped"]
            steps[name] = step
        return steps[name]

    # Engine stages come together, to share a job, and one that never ends comes last.
    def lateness(name: str) -> tuple[bool, bool]:
        return sections[name].needs == "engine", not sections[name].cacheable

    for name in sorted(config.stages, key=lateness):
        add(name)
    for name, stage in sections.items():
        if stage.follows in steps:
            add(name)
    return _around_the_engine(list(steps.values()))


def _around_the_engine(steps: list[Step]) -> list[Step]:
    """The engine's stages share a job, so all their other inputs must come before it."""
    later: list[Step] = []
    for step in steps:
        on_engine = step.stage.needs == "engine"
        waits_for = [other for other in step.inputs if other in later]
        if on_engine and (cause := next((s for s in waits_for if s.stage.needs != "engine"), None)):
            raise InputError(
                f"{step.name} needs the engine, but its input {cause.name} runs after it stops"
            )
        if on_engine or waits_for:
            later.append(step)
    return sorted(steps, key=later.__contains__)


def _skip(stage: Stage, setup: Setup) -> str | None:
    if setup.engine.is_url and stage.needs != "engine" and not stage.follows:
        return "the server at engine.url has weights of its own"
    return stage.skip(setup)


def _engine(config: Config, setup: Setup) -> EngineConfig:
    model = setup.source
    if isinstance(model.weights, RandomWeights):
        model = replace(model, weights=replace(model.weights, formats=setup.formats))
    engine = replace(config.engine, device=setup.device)
    settings = {name: getattr(engine, name) for name in NATIVE}
    online = {key: getattr(config.eplb, key) for key in ("layer_updates_per_iter", "window_tokens")}
    nodes = 1 if config.engine.is_url else config.cluster.nodes_for(setup.ranks)
    return EngineConfig(model, setup.ranks, **settings, **online, nodes=nodes)

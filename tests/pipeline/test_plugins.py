"""The example plug-in, built and installed into a folder, and broken ones written by hand."""

import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from bringup.errors import InputError
from bringup.pipeline import plan
from bringup.pipeline.code import Code
from bringup.pipeline.config import schema
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.groups import config_files
from bringup.pipeline.stage import stage_types
from bringup.runtime import plugins
from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.models import describe
from bringup.runtime.plugins import CONF, FAMILY, STAGE
from bringup.runtime.verify.compare import compare
from tests.checkpoints import architecture_of
from tests.pipeline.launcher import LAUNCH, Launcher

EXAMPLE = LAUNCH.parent / "examples/bringup-mixtral"
PROMPT = "The quick brown fox jumps over the lazy dog, and then does so again."
MODULE = """\
from dataclasses import dataclass
from bringup.pipeline.stage import Stage

@dataclass(frozen=True)
class Idle(Stage):
    pass

@dataclass(frozen=True)
class Fine(Stage):
    after: str = "record"
    def inputs(self, setup): return (self.after,)
    def run(self, context): return {}

@dataclass(frozen=True)
class Served(Fine):
    needs = "engine"

class Undecorated(Fine):
    size: int = 1

@dataclass(frozen=True)
class Greedy(Fine):
    needs = "gpu"

@dataclass(frozen=True)
class Untyped(Fine):
    names: frozenset = frozenset()

def nothing(config): pass
def careless(config): return config["absent"]
"""


@pytest.fixture(scope="module")
def wheel_installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, root / "source")  # a build writes beside its sources
    options = "--no-index", "--no-build-isolation", "--quiet", f"--target={root / 'site'}"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return root / "site"


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    launcher.env["PYTHONPATH"] = str(tmp_path / "site")
    return launcher


@pytest.fixture
def example(launcher, wheel_installed):
    return shutil.copytree(wheel_installed, launcher.folder / "site") / "bringup_mixtral"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(group, line, name="acme", files=None):
        info = f"{name}-1.dist-info"
        metadata = {f"{info}/METADATA": f"Name: {name}\n", "acme.py": MODULE}
        metadata[f"{info}/entry_points.txt"] = f"[{group}]\n{line}"
        for file, text in (metadata | (files or {})).items():
            (path := tmp_path / "site" / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path / "site")
        plugins.installed.cache_clear()

    yield write
    plugins.installed.cache_clear()
    for module in [name for name in sys.modules if name.startswith(("acme", "bringup_mixtral"))]:
        del sys.modules[module]


def test_the_example_s_family_is_verified_and_its_stage_runs_on_ranks(launcher, example, install):
    model = runpy.run_path(EXAMPLE / "make_tiny.py")["make_tiny"](folder := launcher.checkpoint)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(PROMPT)])
    install(FAMILY, "")  # puts the example on this process's path too
    engine = EngineConfig(ModelSource(architecture_of(folder), folder), dtype="float32")
    assert compare(engine, folder, ids.tolist(), lambda *_: None)["stream/1"] < 1e-5

    (launcher.folder / "p.txt").write_text(PROMPT)
    summary = launcher.run(
        "stages=[perplexity]", "perplexity.prompts=p.txt", "engine.dtype=float32"
    )
    expected = model(ids, labels=ids).loss.exp().item()
    assert summary["perplexity"]["metrics"]["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_its_recipe_plans_without_torch_and_its_code_is_in_the_keys(launcher, example):
    def folders():
        recipe = "model=mixtral_8x7b", "model.weights=random", "stages=[record,perplexity]"
        done = launcher.manage(*recipe, "dry_run=true", "summary=summary.json")
        assert done.returncode == 0 and "layers=32 quant=fp8" in done.stdout
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "hydra" in imported and "torch" not in imported
        return {launcher.summary()[name]["dir"] for name in ("record", "perplexity")}

    launcher.command.insert(1, "-Ximporttime")
    before = folders()
    with (example / "family.py").open("a") as file:
        file.write("# edited\n")
    assert not folders() & before
    listed = launcher.manage("--help").stdout
    assert "mixtral_8x7b" in listed and "added stages: perplexity" in listed


def test_jobs_get_a_copy_that_needs_no_installation(install, tmp_path):
    files = {"acme_space/ours/__init__.py": MODULE, "acme_space/theirs/__init__.py": ""}
    install(STAGE, "fine = acme_space.ours:Fine", "Acme.Stages", files)
    (code := Code(tmp_path)).save()
    shutil.rmtree(tmp_path / "site")
    script = "from bringup.pipeline.stage import stage_types; print(stage_types()['fine'])"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=code.folder, text=True)
    assert "acme_space.ours.Fine" in found and not (code.folder / "acme_space/theirs").exists()


def test_a_plug_in_s_hash_covers_its_package_but_not_its_recipes(install, tmp_path):
    def hashed(changes):
        files = {"acme_all/__init__.py": MODULE, "acme_all/conf/model/a.yaml": ""} | changes
        install(STAGE, f"fine = acme_all:Fine\n[{CONF}]\nrecipes = acme_all.conf", files=files)
        return Code(tmp_path).hash_of(plugins.plugins(STAGE)["fine"])

    first = hashed({})
    assert hashed({"acme_all/conf/model/a.yaml": "ranks: 2"}) == first
    assert hashed({"acme_all/deep/helper.py": "SIZE = 2"}) != first


@pytest.mark.parametrize(
    ("group", "line", "fault"),
    [
        (STAGE, "a = acme_absent:Fine", "cannot be imported (ModuleNotFoundError"),
        (STAGE, "a = acme:Absent", "cannot be imported (AttributeError"),
        (STAGE, "a = acme:nothing", "is not a subclass of Stage"),
        (STAGE, "a = acme:Undecorated", "lacks @dataclass"),
        (STAGE, "a = acme:Idle", "has no `run`"),
        (STAGE, "a = acme:Greedy", "has needs='gpu'"),
        (STAGE, "a = acme:Untyped", "a type that OmegaConf takes"),
        (STAGE, "a-b = acme:Fine", "a Python identifier"),
        (STAGE, "bench = acme:Fine", "a name that bringup already uses"),
        (STAGE, "stages = acme:Fine", "a name that bringup already uses"),
        (FAMILY, "granitemoe = acme:nothing", "a name that bringup already uses"),
        (FAMILY, "a = acme:nothing", "returned None, not an Architecture"),
        (FAMILY, "a = acme:careless", "failed on this config.json (KeyError: 'absent')"),
        (CONF, "a = acme_absent.conf", "cannot be found"),
        (CONF, "a = acme_conf.absent", "names no folder"),
        (CONF, "a = acme_conf", "has quant/fp8.yaml, and so does bringup"),
    ],
)
def test_a_broken_plug_in_is_named(group, line, fault, install):
    install(group, line, files={"acme_conf/__init__.py": "", "acme_conf/quant/fp8.yaml": ""})
    use = {STAGE: schema.__wrapped__, CONF: config_files}
    with pytest.raises(InputError) as raised:
        use.get(group, lambda: describe({"model_type": "a"}))()
    assert all(part in str(raised.value) for part in (line, fault, "Mend or uninstall acme"))


def test_two_plug_ins_cannot_share_a_name(install):
    for name in "first", "second":
        install(FAMILY, "a = acme:nothing", name)
    with pytest.raises(InputError, match=r"that (first|second) already uses"):
        describe({"model_type": "a"})


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ("fine", "each other's inputs: fine -> fine"),
        ("recrod", "input 'recrod', which is no stage"),
    ],
)
def test_a_stage_s_inputs_are_checked(after, message, install):
    install(STAGE, "fine = acme:Fine")
    sections = {"fine": stage_types()["fine"](after)}
    config = SimpleNamespace(stages=["fine"], sections=lambda: sections)
    with pytest.raises(InputError, match=message):
        plan._steps(config, SimpleNamespace(engine=EngineSettings()))


def test_all_inputs_of_the_engine_s_job_come_before_it(install):
    install(STAGE, "served = acme:Served")
    served = stage_types()["served"]
    (fine,) = served.__bases__

    class First(fine):
        def inputs(self, setup):
            return ()

    def order(**sections):
        sections = dict.fromkeys(("convert", "place", "record"), First()) | sections
        config = SimpleNamespace(stages=["a", "b"], sections=lambda: sections)
        return [step.name for step in plan._steps(config, SimpleNamespace(engine=EngineSettings()))]

    assert order(a=served("place"), b=served("record")) == ["convert", "place", "record", "a", "b"]
    with pytest.raises(InputError, match="b needs the engine, but its input between runs after"):
        order(a=served("place"), between=fine("a"), b=served("between"))


def test_one_that_imports_torch_is_refused_in_a_line(install, launcher):
    quickly = "import sys; sys.modules['torch'] = sys\n"
    install(STAGE, "fine = acme:Fine", files={"acme.py": quickly + MODULE})
    done = launcher.manage("dry_run=true")
    assert done.returncode == 1 and "imports torch" in done.stderr and done.stderr.count("\n") == 1

"""What a stage declares, and the context that it runs in.

Each module in `stages/` defines one `Stage`. Its name is the module's, and its fields are the
config section of that name; a plug-in's has the name of its entry point. The launcher imports them
all, so slow imports belong inside `run`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from keyword import iskeyword
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, get_args

from omegaconf import OmegaConf

from bringup.pipeline import stages
from bringup.pipeline.setup import Setup
from bringup.runtime.config import EngineConfig, Progress
from bringup.runtime.plugins import STAGE, Plugin, plugins

if TYPE_CHECKING:
    from bringup.pipeline.engines.external import External
    from bringup.runtime.engine import Engine

Metrics = dict[str, float]
Needs = Literal["cpu", "device", "engine"]


class Conclusion(NamedTuple):
    text: str
    fails_run: bool


@dataclass(frozen=True)
class Context:
    setup: Setup
    dir: Path  # empty; renamed once `run` returns, so never store this path
    inputs: Mapping[str, Path]  # the folder of each input that was not skipped
    progress: Progress
    say: Callable[[str], None]  # prints a line on the launcher's terminal
    start_engine: Callable[[], "Engine | External"]

    @property
    def engine(self) -> "Engine | External":
        """Loaded on first use, shared by the job's stages, and stopped by the job."""
        return self.start_engine()


@dataclass(frozen=True)
class Stage:
    """The job calls `run` and `configure`. The launcher calls the rest."""

    # "device" is one GPU, where the run has any. "engine" is all ranks, and implies the inputs
    # `convert` and `place`, and `tune` if the run includes it.
    needs: ClassVar[Needs] = "cpu"
    measures: ClassVar[bool] = False  # also keyed by hardware, libraries and code, as "engine" is
    reads_weights: ClassVar[bool] = True  # a hub checkpoint is downloaded only for such stages
    follows: ClassVar[str | None] = None  # a stage that brings this one along, unless it skips
    cacheable: ClassVar[bool] = True
    resumable: ClassVar[bool] = False  # `dir` then holds whatever a failed attempt left in it
    version: ClassVar[int] = 1  # raise it when the same settings come to give another result
    headline: ClassVar[tuple[str, ...]] = ()  # the metrics in the final table; () shows all

    def skip(self, setup: Setup) -> str | None:
        """Why there is nothing to do, if so."""
        return None

    def check(self, setup: Setup) -> None:
        """Raise `InputError` for settings or files that cannot work."""

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        """The stages whose results this one reads."""
        return ()

    def files(self, setup: Setup) -> Mapping[str, Path]:
        """Files or folders, keyed by content. One named as a field replaces it in the key."""
        return {}

    def depends_on(self, setup: Setup) -> object:
        """What else decides the result, beside fields, inputs and files. JSON or dataclasses."""
        return setup.source_key

    def disk_bytes(self, setup: Setup) -> int:
        """The size of the result, if it is large."""
        return 0

    def fetch(self, setup: Setup) -> None:
        """Download what `run` needs. Called after every check, and only if the stage will run."""

    def run(self, context: Context) -> Metrics:
        raise NotImplementedError

    def label(self) -> str | None:
        """What to report the metrics as, where the stage's name would mislead."""
        return None

    def conclusion(self, metrics: Metrics) -> Conclusion | None:
        """What the result means. One that fails the run is still kept, and fails it when cached."""
        return None

    def configure(self, engine: EngineConfig, result: Path) -> EngineConfig:
        """How this stage's result changes an engine that takes it as an input."""
        return engine


def stage_types(settings: Collection[str] = ()) -> dict[str, type[Stage]]:
    """Ours, then the plug-ins'. `settings` are the config's other names, which none may take."""
    found = {}
    for entry in pkgutil.iter_modules(stages.__path__):
        module = importlib.import_module(f"{stages.__name__}.{entry.name}")
        for value in vars(module).values():
            is_stage = isinstance(value, type) and issubclass(value, Stage)
            if is_stage and value.__module__ == module.__name__:
                found[entry.name] = value
    added = plugins(STAGE, taken=(*found, *settings))
    return found | {name: _checked(plugin) for name, plugin in added.items()}


def _checked(plugin: Plugin) -> type[Stage]:
    if not plugin.entry.name.isidentifier() or iskeyword(plugin.entry.name):
        raise plugin.error("needs a name that is a Python identifier")
    kind = plugin.load()
    if not (isinstance(kind, type) and issubclass(kind, Stage)):
        raise plugin.error("is not a subclass of Stage")
    if "__dataclass_fields__" not in vars(kind):  # its settings would be left out of the key
        raise plugin.error("lacks @dataclass(frozen=True)")
    if kind.run is Stage.run:
        raise plugin.error("has no `run`")
    if kind.needs not in get_args(Needs):
        raise plugin.error(f"has needs={kind.needs!r}, not one of: {', '.join(get_args(Needs))}")
    with plugin.blamed("needs a default and a type that OmegaConf takes for each field"):
        OmegaConf.structured(kind())
    return kind

"""Where the weights come from: a folder, the hub or a seed."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bringup.errors import InputError
from bringup.pipeline.config import Model
from bringup.pipeline.store import Store, digest
from bringup.runtime.checkpoint.files import audit, read_config
from bringup.runtime.checkpoint.scales import audit_scales
from bringup.runtime.checkpoint.schemes import declared_formats
from bringup.runtime.checkpoint.shards import shard_files
from bringup.runtime.config import ModelSource, RandomWeights
from bringup.runtime.memory import checkpoint_bytes
from bringup.runtime.models import describe

PATTERNS = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model"]
CARRIED = ["*.tiktoken", "LICENSE*", "NOTICE*"]  # into a converted checkpoint
# Subfolders hold other copies of the model, but also further chat templates.
NESTED = [f"*/{pattern}" for pattern in PATTERNS if pattern != "*.jinja"]


@dataclass(frozen=True)
class Source:
    model: ModelSource
    config: dict[str, Any]
    key: str
    formats: Mapping[str, str] = field(default_factory=dict)
    missing_bytes: int = 0  # until they are downloaded, the key and the formats are provisional
    stamp: str = ""  # of a folder of the user's, which could change while jobs wait


def find_source(model: Model, store: Store) -> Source:
    """Uses the network only for the config.json of a hub model that no recipe describes."""
    if model.path is None:
        raise InputError("set model.path to a checkpoint folder or a hub id")
    on_hub = _is_hub_id(model.path)
    random = model.weights == "random"
    folder: Path | None
    if not on_hub:
        folder = Path(model.path).expanduser().resolve()
    elif model.config:
        folder = None if random else _snapshot(model.path, model.revision)
    else:
        folder = _snapshot(model.path, model.revision) or _download_config(
            model.path, model.revision
        )
    config = read_config(folder) if folder else model.config
    whole = describe(config)
    architecture = whole if model.layers is None else whole.first_layers(model.layers)
    if random:
        source = ModelSource(architecture, RandomWeights(model.seed, {}, model.routing_skew))
        return Source(source, config, digest(asdict(source)), declared_formats(config))
    if folder is None or (on_hub and not _is_complete(folder)):
        formats = declared_formats(config)
        cached = sum(file.stat().st_size for file in folder.glob(PATTERNS[0])) if folder else 0
        missing = max(checkpoint_bytes(whole, formats) - cached, 1)
        key = digest([architecture, model.path, model.revision])
        return Source(ModelSource(architecture, hub_cache()), config, key, formats, missing)
    formats = audit(folder, architecture)
    stamp, files = "" if on_hub else stamp_of(folder), _files(folder)
    key = digest([architecture, [model.path, folder.name] if on_hub else store.contents(files)])
    if config.get("quantization_config") or set(formats.values()) != {"bf16"}:
        store.once(f"scales-{key}", lambda: audit_scales(folder, architecture))
    return Source(ModelSource(architecture, folder), config, key, formats, stamp=stamp)


def stamp_of(folder: Path) -> str:
    stats = {file.name: file.stat() for file in _files(folder)}
    return digest({name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()})


def _files(folder: Path) -> list[Path]:
    return [file for pattern in PATTERNS for file in folder.glob(pattern)]


def _is_hub_id(path: str) -> bool:
    folder = Path(path).expanduser()
    if folder.is_dir():
        return False
    if folder.exists():
        raise InputError(f"model.path={path} is a file; give the checkpoint's folder")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        raise InputError(f"model.path={path}: no such folder, and not a hub id (owner/name)")
    return True


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _snapshot(repo: str, revision: str) -> Path | None:
    """The cached folder, which is named after its commit."""
    from huggingface_hub import try_to_load_from_cache

    with _hub_errors(repo):
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _is_complete(snapshot: Path) -> bool:
    try:
        return all(file.exists() for file in (*shard_files(snapshot), snapshot / "tokenizer.json"))
    except InputError:
        return False


def _download_config(repo: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _hub_errors(f"{repo}, which is not a local folder either,"):
        return Path(hf_hub_download(repo, "config.json", revision=revision)).parent


def download(model: Model) -> None:
    from huggingface_hub import snapshot_download

    assert model.path is not None
    with _hub_errors(model.path):
        folder = snapshot_download(
            model.path,
            revision=model.revision,
            allow_patterns=PATTERNS + CARRIED,
            ignore_patterns=NESTED,
        )
    if not _is_complete(Path(folder)):
        raise InputError(f"could not get safetensors weights and tokenizer.json for {model.path}")


@contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each version of the client raises its HTTP library's own types
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"cannot get {what} from the Hugging Face hub: {cause}") from None

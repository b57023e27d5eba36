"""The schema of `conf/engine`."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path

from bringup.runtime.config import EngineConfig


def api_key() -> str:
    """Of our server, and of the one at `engine.url`. It is no setting, since those are logged."""
    return os.environ.get("BRINGUP_API_KEY", "")


@dataclass(frozen=True)
class Preset:
    """How to start another engine's server. The first five hold Jinja templates."""

    command: list[str] = field(default_factory=list)  # one argument each; empty ones are dropped
    env: dict[str, str] = field(default_factory=dict)  # empty ones are unset
    files: dict[str, str] = field(default_factory=dict)  # written to `folder`, by name
    refusals: list[str] = field(default_factory=list)  # empty, or why the run cannot work
    model: str = "{{ name }}"  # what requests call it
    health: str = "/health"
    all_tokens: int | None = -1  # the `top_k` that keeps every token; None sends none


@dataclass(frozen=True)
class EngineSettings:
    name: str = "native"  # or "url", or that of a preset
    device: str = "auto"
    dtype: str = EngineConfig.dtype
    activations: str = EngineConfig.activations
    exchange: str = EngineConfig.exchange
    share_gpu: bool = EngineConfig.share_gpu
    stall_seconds: float = EngineConfig.stall_seconds
    max_sequences: int = EngineConfig.max_sequences
    max_step_tokens: int = EngineConfig.max_step_tokens
    max_length: int = EngineConfig.max_length
    cache_tokens: int | None = EngineConfig.cache_tokens
    launch_table: str = EngineConfig.launch_table  # `tune`'s replaces the shipped ones
    url: str | None = None
    model: str | None = None  # the name at `url`; by default, the first that it lists
    tp: int = 1  # ranks that share one attention; the groups are data-parallel
    ep: int | None = None  # groups that the experts are dealt into; by default, `ranks`
    tuned: str | None = None  # a folder of that engine's tuned MoE files
    args: list[str] = field(default_factory=list)  # more arguments for its server
    start_minutes: float = 30.0
    preset: Preset = field(default_factory=Preset)

    @property
    def is_native(self) -> bool:
        return self.name == "native"

    @property
    def is_url(self) -> bool:
        return self.name == "url"

    @property
    def launch_table_file(self) -> Path | None:
        is_file = self.launch_table not in ("shipped", "defaults")
        return Path(self.launch_table).expanduser() if is_file else None


# The settings that go to our own engine. `model` is in both, with two meanings.
NATIVE = {f.name for f in fields(EngineSettings)} & {f.name for f in fields(EngineConfig)} - {
    "model"
}

"""The command line: Hydra's overrides, a sweep over them, or one of the management commands."""

import argparse
import itertools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from bringup.errors import InputError
from bringup.pipeline import manage
from bringup.pipeline.config import Config, describe_error, parse, schema
from bringup.pipeline.groups import OURS, PluginGroups, config_files
from bringup.pipeline.launch import LaunchError, launch, naming
from bringup.pipeline.redaction import redact
from bringup.pipeline.signals import on_stop_signals, quit_now
from bringup.runtime.plugins import FAMILY, STAGE, plugins

MULTIRUN = ("-m", "--multirun")
OVERRIDE = re.compile("~|[^-].*=")
MOST_MEMBERS = 1000
LONGEST_HUB_TIMEOUT = 86_400


def main() -> None:
    arguments = sys.argv[1:]
    _cap_hub_timeouts()
    with _short_errors():
        if set(arguments) & {"-h", "--help"}:
            return print(_help())
        if arguments and arguments[0] in manage.COMMANDS:
            return manage.run(*arguments)
        config_files()  # refuses those that clash
        Plugins.instance().register(PluginGroups)
        ConfigStore.instance().store("schema", schema())
        on_stop_signals(quit_now)
        if configs := _compose(arguments):
            launch(configs, arguments)


def _compose(arguments: list[str]) -> dict[str, Config]:
    """By member name; none if Hydra has answered an option such as `--cfg`.

    Hydra would run a sweep's members one by one, so it is shown only the first. It also takes no
    option between two overrides.
    """
    overrides = [quoted(each) for each in arguments if OVERRIDE.match(each)]
    options = [each for each in arguments if not OVERRIDE.match(each) and each not in MULTIRUN]
    members = expand(overrides) if set(arguments) & set(MULTIRUN) else {}
    sys.argv[1:] = [*next(iter(members.values()), overrides), *options]
    configs = {}
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, and leave the wording to us
    # Since Python 3.14, argparse rejects a help text that Hydra 1.3 builds lazily.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]

    @hydra.main(config_path="pkg://bringup.conf", config_name="config", version_base="1.3")
    def application(first: DictConfig) -> None:
        with _short_errors():
            if not members:
                configs[""] = parse(first)
            for name, own in members.items():
                with naming(name), _hydra_errors():
                    configs[name] = parse(hydra.compose(HydraConfig.get().job.config_name, own))

    with _hydra_errors():
        application()
    return configs


def quoted(override: str) -> str:
    """Hydra's grammar refuses many plain paths, such as `~/données (2)`, unless they are quoted."""
    key, _, value = override.partition("=")
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        if value and not value.startswith(tuple("[{'\"")):
            choices = (QuotedString(each, Quote.single) for each in value.split(","))
            return f"{key}={','.join(each.with_quotes() for each in choices)}"
    return override


def _cap_hub_timeouts() -> None:
    """Sites behind a caching proxy set them to years, which overflows in the hub's client."""
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        if (seconds := os.environ.get(name, "")).isdecimal():
            os.environ[name] = str(min(int(seconds), LONGEST_HUB_TIMEOUT))


def _help() -> str:
    """Hydra's own takes most of a second to list the groups."""
    files = config_files()
    choices = {
        group: [file.stem for file in files if str(file.parent) == group]
        for group in ("model", "quant", "eplb", "engine", "cluster")
    }
    choices |= {"added families": [*plugins(FAMILY)], "added stages": [*plugins(STAGE)]}
    lines = (f"{title}: {', '.join(sorted(names))}" for title, names in choices.items() if names)
    return (OURS / "help.txt").read_text() + "\n".join(lines)


def expand(overrides: list[str]) -> dict[str, list[str]]:
    """Each member's overrides, named by those that vary."""
    with _hydra_errors():
        parsed = OverridesParser.create().parse_overrides(overrides)
    axes, size = [], 1
    for override in parsed:
        choices = [str(override.input_line)]
        if override.is_sweep_override():
            with _hydra_errors():
                values = itertools.islice(override.sweep_string_iterator(), MOST_MEMBERS + 1)
                choices = [f"{override.get_key_element()}={v}" for v in dict.fromkeys(values)]
        axes.append(choices)
        size *= len(choices)
    if not 0 < size <= MOST_MEMBERS:
        raise InputError(f"a sweep must have from 1 to {MOST_MEMBERS:,} members")
    return {
        " ".join(each for each, axis in zip(member, axes, strict=True) if len(axis) > 1): [*member]
        for member in itertools.product(*axes)
    }


@contextmanager
def _hydra_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError("a config file is not UTF-8 text; save it as UTF-8") from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        text = str(error).partition("\nConfig search path")[0].strip()
        if isinstance(error.__cause__, OmegaConfBaseException):
            text += f"\n{describe_error(error.__cause__)}"
        raise InputError(text) from None


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, LaunchError, OSError) as error:
        sys.exit(f"error: {redact(str(error))}")
    except KeyboardInterrupt:
        quit_now()

"""The folders of config groups: ours, and those of plug-ins."""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

import bringup.conf
from bringup.runtime.plugins import CONF, plugins

OURS = Path(bringup.conf.__file__).parent


def config_files() -> list[Path]:
    """Relative to their folders. Hydra would silently take the first of two with one name."""
    owners = dict.fromkeys(_files(OURS), "bringup")
    for plugin in plugins(CONF).values():
        for file in _files(plugin.folder()):
            if file in owners:
                raise plugin.error(f"has {file}, and so does {owners[file]}")
            owners[file] = plugin.distribution
    return list(owners)


def _files(folder: Path) -> list[Path]:
    return [file.relative_to(folder) for file in folder.rglob("*.yaml")]


class PluginGroups(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for plugin in plugins(CONF).values():
            search_path.append(plugin.distribution, f"file://{plugin.folder()}")

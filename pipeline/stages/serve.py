"""Serve the model over HTTP until interrupted."""

import contextlib
import os
from dataclasses import dataclass

from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage


@dataclass(frozen=True)
class Serve(Stage):
    needs = "engine"
    cacheable = False

    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes a free one

    def check(self, setup: Setup) -> None:
        from bringup.runtime.server.app import bind

        bind(self.host, self.port).close()

    def run(self, context: Context) -> Metrics:
        from bringup.runtime.server.app import serving

        engine, name = context.engine, context.setup.name
        key = os.environ.get("BRINGUP_API_KEY", "")  # no setting, since settings are logged

        async def serve() -> None:
            async with serving(engine, name, self.host, self.port, key) as url:
                context.say(f"Serving {name} at {url}/v1; Ctrl-C stops it")
                await engine.watch()

        with contextlib.suppress(KeyboardInterrupt):
            engine.run(serve())
        return {}

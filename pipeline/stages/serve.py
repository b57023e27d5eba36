"""Serve the model over HTTP until interrupted."""

import contextlib
from dataclasses import dataclass

from bringup.errors import InputError
from bringup.pipeline.engines.settings import api_key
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

        if not setup.engine.is_native:
            raise InputError("stages=[serve] needs engine=native")
        if setup.is_local:
            bind(self.host, self.port).close()

    def run(self, context: Context) -> Metrics:
        from bringup.runtime.engine import Engine
        from bringup.runtime.server.app import serving

        engine, name = context.engine, context.setup.name
        assert isinstance(engine, Engine)

        async def serve() -> None:
            async with serving(engine, name, self.host, self.port, api_key()) as url:
                context.say(f"Serving {name} at {url}/v1; Ctrl-C stops it")
                await engine.watch()

        with contextlib.suppress(KeyboardInterrupt):
            engine.run(serve())
        return {}

"""Score the model on any of lm-eval's tasks, by name."""

import json
from dataclasses import dataclass, field
from importlib.metadata import version

from bringup.errors import InputError, require_at_least
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage


@dataclass(frozen=True)
class Evals(Stage):
    needs = "engine"

    tasks: list[str] = field(default_factory=list)
    limit: int | None = None  # scores only the first problems of each
    shots: int | None = None  # by default, each task's own

    def skip(self, setup: Setup) -> str | None:
        return "random weights have no accuracy" if setup.random_weights else None

    def check(self, setup: Setup) -> None:
        if not self.tasks:
            raise InputError("evals.tasks is empty; name some, as in 'evals.tasks=[arc_easy]'")
        require_at_least(1, "evals.", self, "limit")
        require_at_least(0, "evals.", self, "shots")

    def depends_on(self, setup: Setup) -> object:
        return setup.source_key, version("lm_eval")

    def fetch(self, setup: Setup) -> None:
        from bringup.pipeline.scoring.harness import load_tasks

        load_tasks(self.tasks, self.shots)

    def run(self, context: Context) -> Metrics:
        from bringup.pipeline.scoring.harness import load_tasks, score, to_json
        from bringup.pipeline.scoring.model import EngineModel

        model = EngineModel(context.engine, context.progress)
        loaded = load_tasks(self.tasks, self.shots)
        for name, task in loaded["tasks"].items():
            if self.shots and not task.get_config("num_fewshot"):
                context.say(f"lm-eval runs {name} with no shots, whatever evals.shots is")
        results = score(model, loaded, self.limit)
        with (context.dir / "samples.jsonl").open("w") as file:
            for task, samples in results.pop("samples").items():
                file.writelines(f"{to_json(sample | {'task': task})}\n" for sample in samples)
        (context.dir / "results.json").write_text(to_json(results, indent=2))
        metrics = {
            f"{task}/{name.removesuffix(',none')}": value
            for task, scores in json.loads(to_json(results["results"])).items()
            for name, value in scores.items()
            if "," in name and isinstance(value, int | float)
        }
        return metrics | {"truncated_prompts": model.truncated}

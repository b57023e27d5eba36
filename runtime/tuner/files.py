"""Writes what tuning found, in the form that its engine reads."""

import json
from pathlib import Path

from bringup.kernels.table import Table
from bringup.runtime.tuner.schedule import Results


def write(results: Results, engine: str, folder: Path) -> None:
    survey = results.survey
    (path := folder / survey.file).parent.mkdir(parents=True, exist_ok=True)
    if engine == "native":
        table = Table(gpu=survey.gpu, triton=survey.triton)
        for each in results.found:
            table.entries.setdefault(each.key, {})[each.tokens] = each.settings
        return table.save(path)
    # They take the nearest count in the file, however far, so the untuned ones get their default.
    counts = {case.tokens: case.default for case in survey.cases}
    counts |= {each.tokens: each.settings for each in results.found}
    stamp = {"triton_version": survey.triton} if engine == "vllm" else {}  # SGLang's is its folder
    path.write_text(json.dumps({**stamp, **{str(n): counts[n] for n in counts}}, indent=4) + "\n")

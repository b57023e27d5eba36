"""Online EPLB on Granite when the traffic changes from maths problems to Python source.

Run as `python -m benchmarks.traffic_switch DATA`, a folder with GSM8K's train.jsonl. The first plan
assumes an even load, and each half of the run reads prompts alone, in steps of 128 tokens a rank.
"""

import argparse
import inspect
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.granite import MODEL
from bringup.pipeline.config import Model
from bringup.pipeline.scoring.problems import read_folder
from bringup.pipeline.source import download
from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.engine import Engine
from bringup.runtime.eplb.planner import default_slots, plan
from bringup.runtime.query import Query
from bringup.runtime.request import Sampling
from tests.checkpoints import architecture_of

PROMPT_TOKENS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=20_000, help="of each kind of traffic")
    parser.add_argument("--window", type=int, default=4096, help="eplb.window_tokens")
    args = parser.parse_args()
    rows = read_folder(args.data)["train"][:2000]
    traffic = {
        "maths": "\n".join(f"{row['question']}\n{row['answer']}" for row in rows),
        "python": inspect.getsource(inspect) + inspect.getsource(argparse),
    }
    download(Model(path=MODEL))
    folder = Path(hf_hub_download(MODEL, "config.json", local_files_only=True)).parent
    model = architecture_of(folder).first_layers(args.layers)
    slots = default_slots(model.moe.experts, args.ranks, spares=True)
    config = EngineConfig(
        ModelSource(model, folder),
        args.ranks,
        placement=plan(np.ones((len(model.moe_layers), model.moe.experts)), slots, args.ranks),
        layer_updates_per_iter=2,
        window_tokens=args.window,
        max_step_tokens=PROMPT_TOKENS,
        cache_tokens=1024,
    )
    print("traffic   step  balance  slots moved")
    with Engine(config) as engine:
        for name, text in traffic.items():
            ids = engine.tokenizer.encode(text)[: args.tokens]
            starts = range(0, len(ids), PROMPT_TOKENS)
            engine.generate([Query(ids[i : i + PROMPT_TOKENS], Sampling(1)) for i in starts])
            while engine.rounds:
                print("{:7} {:6} {:8.3f} {:12}".format(name, *engine.rounds.popleft()))


if __name__ == "__main__":
    main()

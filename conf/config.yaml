defaults:
  - schema # pipeline/config.py, and a section for each stage
  - quant: fp8
  - eplb: none
  - engine: native
  - cluster: local
  - _self_
  - model: granite_1b # last, so that its recipe can change all of the above
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

stages: [record, convert, place, tune, infer, bench, gsm8k]

hydra:
  # Everything is written under workdir, and nothing by Hydra.
  output_subdir: null
  run:
    dir: .

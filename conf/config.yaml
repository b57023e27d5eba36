defaults:
  - schema # pipeline/config.py, and a section for each file in pipeline/stages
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
  # Everything is written under workdir, and nothing by Hydra for a single run.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${workdir}/sweeps
    subdir: .
  help:
    app_name: bringup
    template: |
      bringup: bring up a mixture-of-experts model. Every argument is a Hydra override.

        model=NAME                       a recipe, from the list below
        model=custom model.path=P        a checkpoint folder or hub id
        model.weights=random             seeded weights of the real shape; downloads nothing
        model.layers=N                   only the first N layers
        quant=NAME eplb=NAME ranks=N     these replace the recipe's
        stages=[NAME,...]                these stages, and whatever they need
        dry_run=true                     print the plan and what is cached
        workdir=DIR summary=FILE         where results go
        --cfg job                        print every setting

      $APP_CONFIG_GROUPS

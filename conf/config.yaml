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
  # Everything is written under workdir, and nothing by Hydra.
  output_subdir: null
  run:
    dir: .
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
        engine=NAME                      ours, another engine, or url with engine.url=URL
        dry_run=true                     print the plan and what is cached
        workdir=DIR summary=FILE         where results go
        -m quant=fp8,nvfp4               a sweep; baseline=N picks the member to compare with
        cluster=slurm detach=true        submit the jobs, and exit
        force=[NAME,...]                 run these stages again
        --cfg job                        print every setting

      In place of overrides, each with an optional workdir=DIR:

        status [SWEEP], cancel SWEEP     SLURM sweeps
        artifacts [STAGE], clear STAGE[/KEY], clear all

      $APP_CONFIG_GROUPS

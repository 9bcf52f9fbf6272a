# Later entries override earlier ones, and the command line overrides them all.
# `base` holds every key at its default: see docs/configuration.md, or print them with `--cfg job`.
defaults:
  - base
  - _self_
  - model: tiny
  - data: moby_dick
  - optim: galore
  - precision: fp8
  - parallel: ddp
  - logger: wandb
  - experiment: null

hydra:
  help:
    template: |
      usage: galore-fp8 train [-m] [--config-dir DIR] [GROUP=CHOICE ...] [KEY=VALUE ...]

      Train a Llama with FP8 GEMMs and GaLore. The same command resumes an unfinished run.

        -m                 run once for each combination of values, as in optim.rank=16,32
        --config-dir DIR   also look for groups in DIR, as in DIR/experiment/mine.yaml
        --cfg job          print the config and exit

      Groups:

      $APP_CONFIG_GROUPS
      Keys:

      $CONFIG

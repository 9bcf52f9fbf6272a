# Projected gradients at the rates of the GaLore paper, for the C4 experiments.
defaults:
  - galore_projected
  - _self_

lr: 0.01
scale: 0.25
width_exponent: 0.0
betas: [0.9, 0.999]

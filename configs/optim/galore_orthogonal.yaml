# galore_projected with orthogonalised momentum in place of Adam: nearly as fast, and with half the state.
defaults:
  - galore_projected
  - _self_

rule: orthogonal
width_exponent: 0.0
betas: [0.9, 0.95]

# Projected gradients, tuned for loss: orthogonalised momentum, and a rotating quarter of the residual.
gradient: projected
lr: 0.04
scale: 0.0625
update_proj_gap: 50
cohorts: 4
carry_moments: true
rule: orthogonal
residual: true
residual_share: 0.25

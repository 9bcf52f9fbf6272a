# Full gradients, with what the subspace misses applied too. It keeps no more state than GaLore.
gradient: full
lr: 0.01
scale: 0.125
update_proj_gap: 25
carry_moments: true
residual: true

# Full gradients, with what the subspace misses applied too. It keeps no more state than GaLore.
gradient: full
lr: 0.02
scale: 0.0625
width_exponent: 1.0
update_proj_gap: 25
carry_moments: true
residual: true

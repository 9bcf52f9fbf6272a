# GaLore as published: every basis from an exact SVD at the same step, and moments left as they are.
gradient: full
lr: 0.01
scale: 0.25
eps: 1e-6
update_proj_gap: 200
refresh: svd
cohorts: 1
allow_tf32: false

# The fastest and leanest: backward forms only the low-rank gradients.
gradient: projected
lr: 0.02
scale: 0.125
update_proj_gap: 200
carry_moments: true

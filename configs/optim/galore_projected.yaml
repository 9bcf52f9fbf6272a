# The fastest and leanest: backward forms only the low-rank gradients.
gradient: projected
lr: 0.01
scale: 0.25
update_proj_gap: 200
carry_moments: true

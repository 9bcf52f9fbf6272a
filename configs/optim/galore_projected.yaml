# The fastest: backward forms only the low-rank gradients.
gradient: projected
lr: 0.04
scale: 0.0625
width_exponent: 1.0
# Short memories: the second moment then forgets an old basis well within a gap.
betas: [0.8, 0.95]
update_proj_gap: 200
carry_moments: true

# The default: GaLore's Adam on projected gradients, with its result orthogonalised.
rule: orthogonal_adam
rank_floor: 1024
lr: 0.04
scale: 0.125
width_exponent: 0.5
# Short memories: the second moment then forgets an old basis well within a gap.
betas: [0.8, 0.95]
weight_decay: 0.01
update_proj_gap: 50
refresh: sketch
cohorts: 4
carry_moments: true
schedule: wsd
decay: 1.0
final_lr_ratio: 0.01

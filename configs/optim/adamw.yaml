# The baseline. The matrices learn at lr × scale, the head at lr × head_scale, and the rest at lr.
method: adamw
gradient: full
lr: 0.04
scale: 0.02
width_exponent: 0.125
betas: [0.8, 0.95]
weight_decay: 0.01
schedule: wsd
decay: 1.0
final_lr_ratio: 0.01

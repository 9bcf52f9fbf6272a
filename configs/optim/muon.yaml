# Orthogonalised momentum at full rank, with normalised rows.
rule: muon
rank: full
lr: 0.04
scale: 0.1
width_exponent: 0.5
betas: [0.9, 0.95]
weight_decay: 0.01
schedule: wsd
decay: 1.0
final_lr_ratio: 0.01

# The GaLore paper's Adam at the paper's rates, on projected gradients. For the C4 experiments.
lr: 0.01
scale: 0.25
betas: [0.9, 0.999]
update_proj_gap: 200
carry_moments: true

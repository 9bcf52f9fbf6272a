# The baseline. The matrices learn at lr × scale, and the embedding, head and norms at lr.
method: adamw
gradient: full
lr: 0.04
scale: 0.02
width_exponent: 1.0

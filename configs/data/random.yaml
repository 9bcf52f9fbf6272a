# Seeded uniform tokens, for benchmarks.
path: random:32000

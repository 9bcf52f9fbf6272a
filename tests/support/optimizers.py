"""Overrides for the ways of stepping that no preset has, all at a quarter of the width."""

ADAM = "optim=galore_c4"
STRIPES = f"{ADAM} optim.rule=orthogonal optim.residual=true"
RESIDUAL = f"{ADAM} optim.gradient=full optim.residual=true"

"""The optimizer: one core, the update rules, and the projection that they may run in.

This file imports nothing, so that a config can read `options` without waiting for torch.
"""

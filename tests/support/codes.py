"""Matrices in 8 bits, and what they stand for in fp64."""

from galore_fp8.kernels.fp8.coded import CodedMatrix


def coded(values):
    stored = CodedMatrix.zeros(values.shape, values.device)
    stored.store(values)
    return stored


def spacing(stored):
    return stored.scales.double().repeat_interleave(128, -1)[..., : stored.shape[-1]]


def exact(stored):
    return stored.codes.double() * spacing(stored)

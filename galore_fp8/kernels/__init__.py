"""Kernels, each with its launcher and a plain-torch reference. No autograd here."""

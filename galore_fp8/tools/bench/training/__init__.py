"""Whole training steps: ours through the real trainer, and other libraries' on transformers' Llama."""

"""Corrections to Triton's interpreter, whose own FP8 and BF16 handling is wrong in 3.6 to 3.9.

It misrounds casts to FP8, truncates to BF16, and does BF16 arithmetic on the raw bits. Here torch does
the conversions, and BF16 operands are widened before any arithmetic. It is also spared work that has no
effect, which took most of its time.
"""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

TORCH_TYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


def convert_float(array, source, target, rounding_mode=None):
    """The bits of `array` cast to `target`, to nearest even. FP8 saturates, as the GPU's `cvt` does."""
    target_type = TORCH_TYPES[target.name]
    raw = torch.frombuffer(bytearray(np.asarray(array).tobytes()), dtype=TORCH_TYPES[source.name])
    values = raw.to(torch.float32)
    if target_type.itemsize == 1:
        limit = torch.finfo(target_type).max
        values = values.clamp(-limit, limit)
    bits = values.to(target_type).view(torch.uint8).numpy()
    return bits.view(f"u{target_type.itemsize}").reshape(np.shape(array))


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    bits = handle.data.view(np.uint16).astype(np.uint32) << 16
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


def install():
    builder = interpreter.InterpreterBuilder
    stock_dot, stock_binary_op = builder.create_dot, builder.binary_op
    stock_patch = interpreter._patch_lang_tensor

    def create_dot(self, a, b, *rest):
        return stock_dot(self, widened(a), widened(b), *rest)

    def binary_op(self, lhs, rhs, op):
        result = stock_binary_op(self, widened(lhs), widened(rhs), op)
        if lhs.dtype.scalar != tl.bfloat16 or result.data.dtype == np.bool_:
            return result
        return interpreter.TensorHandle(convert_float(result.data, tl.float32, tl.bfloat16), tl.bfloat16)

    def create_si_to_fp(self, source, target):
        if target.scalar == tl.bfloat16:
            source = self.cast_impl(source, tl.float32)
        return self.cast_impl(source, target)

    def create_fma(self, x, y, z):
        exact = x.data.astype(np.float64) * y.data + z.data  # the stock one rounds the product
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    def patch_lang_tensor(tensor, scope):
        stock_patch(tensor, scope)
        # NumPy 2.4 no longer turns a one-element array into an int.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._convert_float = convert_float
    interpreter._patch_lang_tensor = patch_lang_tensor
    builder.create_dot = create_dot
    builder.binary_op = binary_op
    builder.create_fma = create_fma
    builder.create_si_to_fp = create_si_to_fp
    skip_idle_work()


def skip_idle_work():
    """Each call within a kernel patches all of `tl` anew, where once a launch and module is enough."""
    function, patched = interpreter.InterpretedFunction, set()
    stock_run, stock_call = function.run, function.__call__

    def run(self, *args, **kwargs):
        patched.clear()
        return stock_run(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return stock_call(self, *args, **kwargs)

    function.run, function.__call__ = run, call
    # Every integer operation is repeated in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def assert_tests_pass(*arguments):
    """Run the tests marked `interpreter` among those that pytest's `arguments` select."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]

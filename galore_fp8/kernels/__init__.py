"""One op a file: its kernel, its launcher and a plain-torch reference. Nothing here knows of autograd."""

from galore_fp8.kernels.galore_step import galore_adam_step
from galore_fp8.kernels.gemm import blockwise_gemm
from galore_fp8.kernels.grouped_gemm import grouped_gemm, masked_grouped_gemm
from galore_fp8.kernels.matmul import matmul
from galore_fp8.kernels.quantize import quantize
from galore_fp8.kernels.quantized import Quantized, dequantize

__all__ = [
    "Quantized",
    "blockwise_gemm",
    "dequantize",
    "galore_adam_step",
    "grouped_gemm",
    "masked_grouped_gemm",
    "matmul",
    "quantize",
]

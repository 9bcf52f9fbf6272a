"""Each op is a kernel, its launcher and a plain-torch reference. Nothing here knows of autograd."""

from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import Quantized, dequantize
from galore_fp8.kernels.gemm.blockwise import blockwise_gemm
from galore_fp8.kernels.gemm.grouped import grouped_gemm, masked_grouped_gemm
from galore_fp8.kernels.product.matmul import matmul
from galore_fp8.kernels.update.galore_step import galore_adam_step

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

"""DeepGEMM's interface of mid-2025: `from galore_fp8.compat import deep_gemm` replaces `import deep_gemm`."""

from galore_fp8.compat.deep_gemm import jit_kernels, utils
from galore_fp8.compat.deep_gemm.jit_kernels import *  # noqa: F403
from galore_fp8.compat.deep_gemm.utils import *  # noqa: F403

__all__ = jit_kernels.__all__ + utils.__all__

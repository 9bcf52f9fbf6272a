"""A decoder's ops between its GEMMs, which write the next GEMM's operand themselves."""

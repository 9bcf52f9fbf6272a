"""What a researcher runs beside training: evaluation, export, sweeps and benchmarks."""

"""What a researcher runs beside training: estimates, evaluation, export, sweeps and benchmarks."""

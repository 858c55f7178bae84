"""Hardware-dependent code: precision, memory, sharding, compilation, CPU kernels and the PRNG."""

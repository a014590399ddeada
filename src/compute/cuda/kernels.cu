// One image holds them all, since nvcc spends seconds on its own headers.
#include "compute/cuda/attention.cuh"
#include "compute/cuda/products.cuh"
#include "compute/cuda/prompt_attention.cuh"
#include "compute/cuda/rows.cuh"

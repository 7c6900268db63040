// The values of the default embedding. gpunorm/models/embedding/saturation.py has the formula.
#include "common.cuh"

// As in gpunorm/models/embedding/_cpu.py.
constexpr float LEAST_CEILING = 1.001f;

// out[row, column] = multiplier * (weight * saturated count / size - offset). A block takes a row.
// All of it is in float32, which is what most cards are fast at.
template <class Value>
__global__ void __launch_bounds__(256)
    saturated_rows(const Value* __restrict__ values, const int* __restrict__ genes,
                   const long long* __restrict__ starts, const long long* __restrict__ ends,
                   const float* __restrict__ sizes, const float* __restrict__ multipliers,
                   const int* __restrict__ columns, const float* __restrict__ ceilings,
                   const float* __restrict__ weights, const float* __restrict__ offsets, int width,
                   float* __restrict__ out) {
  const long long row = blockIdx.x;
  const float size = sizes[row], multiplier = multipliers[row];
  out += row * width;
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    out[column] = -multiplier * offsets[column];
  if (size == 0) return;
  __syncthreads();
  const float scale = multiplier / size;
  for (long long entry = starts[row] + threadIdx.x; entry < ends[row]; entry += blockDim.x) {
    const int column = columns[genes[entry]];
    if (column < 0) continue;
    const float count = values[entry], ceiling = fmaxf(size * ceilings[column], LEAST_CEILING);
    const float saturated = count > 1 ? -ceiling * expm1f(count * log1pf(-1 / ceiling)) : count;
    out[column] = saturated * weights[column] * scale - multiplier * offsets[column];
  }
}

// The values of the default embedding. gpunorm/embeddings/default.py has the formula.
#include "common.cuh"

// As in gpunorm/embeddings/_cpu.py.
constexpr float LEAST_CEILING = 1.001f;

struct GeneTerms {
  ReadOnly<int> columns;
  ReadOnly<float> ceilings, weights, offsets;
};

// out[row, column] = multiplier * (weight * saturated count / size - offset). A block takes a row.
// All of it is in float32, which is what most cards are fast at.
template <class Value>
__global__ void __launch_bounds__(256)
    saturated_rows(Rows<Value> rows, const float* __restrict__ sizes,
                   const float* __restrict__ multipliers, GeneTerms terms, int width,
                   float* __restrict__ out) {
  const long long row = blockIdx.x;
  const float size = sizes[row], multiplier = multipliers[row];
  out += row * width;
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    out[column] = -multiplier * terms.offsets[column];
  if (size == 0) return;
  __syncthreads();
  const float scale = multiplier / size;
  for (const long long entry : block_entries(rows, row)) {
    const int column = terms.columns[rows.genes[entry]];
    if (column < 0) continue;
    const float count = rows.values[entry];
    const float ceiling = fmaxf(size * terms.ceilings[column], LEAST_CEILING);
    const float saturated = count > 1 ? -ceiling * expm1f(count * log1pf(-1 / ceiling)) : count;
    out[column] = saturated * terms.weights[column] * scale - multiplier * terms.offsets[column];
  }
}

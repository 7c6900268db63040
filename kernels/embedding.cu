// The values of the default embedding. gpunorm/embeddings/default.py has the formula.
#include "segments.cuh"

// As in gpunorm/embeddings/_cpu.py.
constexpr float LEAST_CEILING = 1.001f;

// The ceilings and weights are batches x columns.
struct GeneTerms {
  ReadOnly<int> columns;
  ReadOnly<float> ceilings, weights, offsets;
};

__device__ inline float saturated(float count, float ceiling) {
  ceiling = fmaxf(ceiling, LEAST_CEILING);
  return count > 1 ? -ceiling * expm1f(count * log1pf(-1 / ceiling)) : count;
}

// out[row, column] = multiplier * (weight * saturated count / size - offset). A block takes a row.
// All of it is in float32, which is what most cards are fast at.
template <class Value>
__global__ void __launch_bounds__(256)
    saturated_rows(Rows<Value> rows, const float* __restrict__ sizes,
                   const float* __restrict__ multipliers, const int* __restrict__ batches,
                   GeneTerms terms, int width, float* __restrict__ out) {
  const long long row = blockIdx.x;
  const float size = sizes[row], multiplier = multipliers[row];
  out += row * width;
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    out[column] = -multiplier * terms.offsets[column];
  if (size == 0) return;
  __syncthreads();
  const float scale = multiplier / size;
  const long long first = (long long)batches[row] * width;
  for (const long long entry : block_entries(rows, row)) {
    const int column = terms.columns[rows.genes[entry]];
    if (column < 0) continue;
    const float value = saturated(rows.values[entry], size * terms.ceilings[first + column]);
    out[column] =
        value * terms.weights[first + column] * scale - multiplier * terms.offsets[column];
  }
}

// The same without multipliers and offsets, laid out like the rows' values. A warp takes a row.
template <class Value, class Real>
__global__ void saturated_entries(Rows<Value> rows, const float* __restrict__ sizes,
                                  const int* __restrict__ batches, GeneTerms terms, int width,
                                  Real* __restrict__ out) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const float size = sizes[row], scale = size > 0 ? 1 / size : 0;
  const long long first = (long long)batches[row] * width;
  for (const long long entry : warp_entries(rows, row)) {
    const int column = terms.columns[rows.genes[entry]];
    const long long at = first + (column < 0 ? 0 : column);  // any will do for an unused gene
    const float value = saturated(rows.values[entry], size * terms.ceilings[at]);
    out[entry] = value * terms.weights[at] * scale;
  }
}

// sums[segment, gene] += weight * (value, value^2), where a value is a saturated count over the
// size, and a cell's weight is its size, up to `largest`.
template <class Value>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    saturated_powers(Rows<Value> rows, const float* __restrict__ sizes,
                     const long long* __restrict__ offsets, const float* __restrict__ ceilings,
                     float largest, double* sums) {
  add_by_gene<2>(rows, offsets, sums, [&](long long row) {
    const float size = sizes[row], inverse = size > 0 ? 1 / size : 0;
    const double weight = fminf(size, largest);
    return [=](Value count, int gene, double* own) {
      add_powers(saturated(count, size * ceilings[gene]) * inverse, weight, own);
    };
  });
}

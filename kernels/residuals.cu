// Residuals of the null model, as dense rows. gpunorm/embeddings/residuals.py has the formulas.
#include "common.cuh"

template <class Work> __device__ Work residual(Work count, Work mean, Work theta, bool pearson) {
  const Work variance = mean * (1 + mean / theta), excess = count - mean;
  if (!(variance > 0)) return 0;
  if (pearson) return excess / sqrt(variance);
  // Near the mean the two terms cancel, so each is taken from the excess itself. The bound keeps
  // the logarithm finite for a count that is lost in rounding beside its mean.
  constexpr Work ABOVE_MINUS_ONE = sizeof(Work) == 4 ? -1 + 6e-8 : -1 + 2e-16;
  const Work ratio = excess / (mean + theta);
  Work half_deviance = count > 0 ? count * log1p(fmax(excess / mean, ABOVE_MINUS_ONE)) : 0;
  if (ratio > -1) half_deviance -= (count + theta) * log1p(ratio);
  return copysign(sqrt(2 * fmax(half_deviance, Work(0))), excess);
}

template <class Work> struct GeneModel {
  ReadOnly<int> columns;
  ReadOnly<Work> shares, zero_factors;  // batches x width
  int n_whole;
  bool separable;  // a zero's residual is sqrt(size) * zero_factors
  bool pearson;
  double clip;
};

// out[row, column] = the clipped residual, less that of a zero count from column n_whole on.
// A block takes a row.
template <class Value, class Work, class Real>
__global__ void __launch_bounds__(256)
    residual_rows(Rows<Value> rows, const Work* __restrict__ sizes, const Work* __restrict__ thetas,
                  const int* __restrict__ batches, GeneModel<Work> model, int width,
                  Real* __restrict__ out) {
  const long long row = blockIdx.x, first = (long long)batches[row] * width;
  const Work size = sizes[row], root_size = sqrt(size), theta = thetas[row], clip = model.clip;
  const auto of_count = [&](Work count, int column) {
    return residual(count, size * model.shares[first + column], theta, model.pearson);
  };
  const auto of_zero = [&](int column) {
    const Work unclipped =
        model.separable ? root_size * model.zero_factors[first + column] : of_count(0, column);
    return fmax(unclipped, -clip);
  };
  out += row * width;
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    out[column] = column < model.n_whole ? of_zero(column) : 0;
  __syncthreads();
  for (const long long entry : block_entries(rows, row)) {
    const int column = model.columns[rows.genes[entry]];
    if (column < 0) continue;
    const Work unclipped = of_count(rows.values[entry], column);
    const Work clipped = fmin(fmax(unclipped, -clip), clip);
    out[column] = column < model.n_whole ? clipped : clipped - of_zero(column);
  }
}

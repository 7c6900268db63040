// Residuals of the null model, as dense rows. gpunorm/models/residuals/model.py has the formulas.
#include "common.cuh"

__device__ double residual(double count, double mean, double theta, bool pearson) {
  const double variance = mean * (1 + mean / theta);
  if (!(variance > 0)) return 0;
  if (pearson) return (count - mean) / sqrt(variance);
  const double ratio = (count - mean) / (mean + theta);
  double half_deviance = count > 0 ? count * log(count / mean) : 0;
  if (ratio > -1) half_deviance -= (count + theta) * log1p(ratio);
  return copysign(sqrt(2 * fmax(half_deviance, 0.0)), count - mean);
}

struct GeneModel {
  ReadOnly<int> columns;
  ReadOnly<double> shares, zero_factors;  // batches x width
  int n_whole;
  bool separable;  // a zero's residual is sqrt(size) * zero_factors
  bool pearson;
  double clip;
};

// out[row, column] = the clipped residual, less that of a zero count from column n_whole on.
// A block takes a row.
template <class Value, class Real>
__global__ void __launch_bounds__(256)
    residual_rows(Rows<Value> rows, const double* __restrict__ sizes,
                  const double* __restrict__ thetas, const int* __restrict__ batches,
                  GeneModel model, int width, Real* __restrict__ out) {
  const long long row = blockIdx.x, first = (long long)batches[row] * width;
  const double size = sizes[row], root_size = sqrt(size), theta = thetas[row];
  const auto of_count = [&](double count, int column) {
    return residual(count, size * model.shares[first + column], theta, model.pearson);
  };
  const auto of_zero = [&](int column) {
    const double unclipped =
        model.separable ? root_size * model.zero_factors[first + column] : of_count(0, column);
    return fmax(unclipped, -model.clip);
  };
  out += row * width;
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    out[column] = column < model.n_whole ? of_zero(column) : 0;
  __syncthreads();
  for (const long long entry : block_entries(rows, row)) {
    const int column = model.columns[rows.genes[entry]];
    if (column < 0) continue;
    const double unclipped = of_count(rows.values[entry], column);
    const double clipped = fmin(fmax(unclipped, -model.clip), model.clip);
    out[column] = column < model.n_whole ? clipped : clipped - of_zero(column);
  }
}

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

// out[row, column] = the clipped residual, less that of a zero count from column n_whole on.
// `separable` means that a zero's residual is sqrt(size) * zero_factors. A block takes a row.
template <class Value, class Real>
__global__ void __launch_bounds__(256)
    residual_rows(const Value* __restrict__ values, const int* __restrict__ genes,
                  const long long* __restrict__ starts, const long long* __restrict__ ends,
                  const double* __restrict__ sizes, const double* __restrict__ thetas,
                  const int* __restrict__ batches, const int* __restrict__ columns,
                  const double* __restrict__ shares, const double* __restrict__ zero_factors,
                  int n_whole, bool separable, bool pearson, double clip,
                  int width, Real* __restrict__ out) {
  const long long row = blockIdx.x, model = (long long)batches[row] * width;
  const double size = sizes[row], root_size = sqrt(size), theta = thetas[row];
  const auto of_zero = [&](int column) {
    const double unclipped = separable ? root_size * zero_factors[model + column]
                                       : residual(0, size * shares[model + column], theta, pearson);
    return fmax(unclipped, -clip);
  };
  out += row * width;
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    out[column] = column < n_whole ? of_zero(column) : 0;
  __syncthreads();
  for (long long entry = starts[row] + threadIdx.x; entry < ends[row]; entry += blockDim.x) {
    const int column = columns[genes[entry]];
    if (column < 0) continue;
    const double unclipped = residual(values[entry], size * shares[model + column], theta, pearson);
    const double clipped = fmin(fmax(unclipped, -clip), clip);
    out[column] = column < n_whole ? clipped : clipped - of_zero(column);
  }
}

// GLM-PCA's work on a tile of cells x genes. gpunorm/models/glmpca/likelihood.py has the formulas.
#include "common.cuh"

// A block takes this many rows, and a thread a column at a time.
constexpr int SLAB = 16;
constexpr float LIMIT = 50;

struct Tile {
  ReadOnly<float> counts, thetas;
  long long n_rows;
  int width;
  bool poisson;  // which has no thetas
};

struct Terms {
  double loss;
  float residual, weight;
};

__device__ inline Terms poisson_terms(float log_mean, float count) {
  log_mean = fminf(log_mean, LIMIT);
  const float mean = expf(fmaxf(log_mean, -LIMIT));
  return {mean - double(count) * log_mean, count - mean, mean};
}

__device__ inline Terms negative_binomial_terms(float log_odds, float count, float theta) {
  const float odds = expf(fmaxf(-fabsf(log_odds), -LIMIT)), larger = 1 / (1 + odds);
  const float p = log_odds > 0 ? larger : odds * larger, q = log_odds > 0 ? odds * larger : larger;
  const float linear = log_odds > 0 ? theta * log_odds : -count * log_odds;
  return {(theta + count) * log1pf(odds) + linear, count * q - theta * p, theta * p};
}

// From the log means, in one sweep over the tile: the loss by row, and by column for each slab;
// with `derivatives` also the residuals and, in place of the log means, the weights.
__global__ void __launch_bounds__(256)
    likelihood_terms(Tile tile, float* __restrict__ log_means, bool derivatives,
                     float* __restrict__ residuals, double* __restrict__ row_losses,
                     double* __restrict__ column_losses) {
  const long long first = (long long)blockIdx.x * SLAB;
  double of_row[SLAB] = {};
  for (int column = threadIdx.x; column < tile.width; column += blockDim.x) {
    const float theta = tile.poisson ? 1 : tile.thetas[column], log_theta = logf(theta);
    float log_mean[SLAB], count[SLAB];  // all loads first, so that they overlap
#pragma unroll
    for (int i = 0; i < SLAB; ++i) {
      const long long at = Min()(first + i, tile.n_rows - 1) * tile.width + column;
      log_mean[i] = log_means[at], count[i] = tile.counts[at];
    }
    double of_column = 0;
#pragma unroll
    for (int i = 0; i < SLAB; ++i) {
      if (first + i >= tile.n_rows) continue;
      const Terms terms = tile.poisson
                              ? poisson_terms(log_mean[i], count[i])
                              : negative_binomial_terms(log_mean[i] - log_theta, count[i], theta);
      of_row[i] += terms.loss;
      of_column += terms.loss;
      if (derivatives) {
        residuals[(first + i) * tile.width + column] = terms.residual;
        log_means[(first + i) * tile.width + column] = terms.weight;
      }
    }
    column_losses[(long long)blockIdx.x * tile.width + column] = of_column;
  }
#pragma unroll
  for (int i = 0; i < SLAB; ++i) {
    const double loss = block_reduce(of_row[i], Sum());
    if (threadIdx.x == 0 && first + i < tile.n_rows) row_losses[first + i] = loss;
  }
}

// In place: sqrt(count + 3/8) - sqrt(mean + 3/8). A mean is its row's factor times its column's.
__global__ void __launch_bounds__(256)
    root_excess(float* __restrict__ counts, const float* __restrict__ of_rows,
                const float* __restrict__ of_columns, long long n_rows, int width) {
  const long long first = (long long)blockIdx.x * SLAB;
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float count[SLAB];  // all loads first, so that they overlap
#pragma unroll
    for (int i = 0; i < SLAB; ++i) count[i] = counts[Min()(first + i, n_rows - 1) * width + column];
#pragma unroll
    for (int i = 0; i < SLAB; ++i)
      if (first + i < n_rows)
        counts[(first + i) * width + column] =
            sqrtf(count[i] + 0.375f) - sqrtf(of_rows[first + i] * of_columns[column] + 0.375f);
  }
}

// sums[slab, 0, column] = the loss at means equal to the counts;
// sums[slab, 1, column] = the part of the negative log-likelihood that has theta but no mean.
__global__ void __launch_bounds__(256)
    constant_terms(Tile tile, double* __restrict__ sums) {
  const long long first = (long long)blockIdx.x * SLAB;
  for (int column = threadIdx.x; column < tile.width; column += blockDim.x) {
    const double theta = tile.poisson ? 1 : tile.thetas[column], log_gamma = lgamma(theta);
    double saturated = 0, normalizer = 0;
    for (long long row = first; row < Min()(first + SLAB, tile.n_rows); ++row) {
      const double count = tile.counts[row * tile.width + column];
      if (count == 0) continue;
      if (tile.poisson) {
        saturated += count - count * log(count);
      } else {
        saturated += theta * log1p(count / theta) + count * log1p(theta / count);
        normalizer += log_gamma - lgamma(count + theta);
      }
    }
    sums[2LL * blockIdx.x * tile.width + column] = saturated;
    sums[(2LL * blockIdx.x + 1) * tile.width + column] = normalizer;
  }
}

// Solves many small positive definite systems in place, by Cholesky. A thread takes a system.
// Entry (i, j <= i) of system s is matrices[i * (i + 1) / 2 + j, s], so that loads coalesce.
template <class Real>
__global__ void solve_systems(Real* matrices, Real* vectors, int size, long long n_systems,
                              double smallest_pivot) {
  const long long system = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (system >= n_systems) return;
  const auto entry = [=](int i, int j) -> Real& {
    return matrices[((long long)i * (i + 1) / 2 + j) * n_systems + system];
  };
  const auto x = [=](int i) -> Real& { return vectors[i * n_systems + system]; };
  for (int i = 0; i < size; ++i) {
    Real forward = x(i);
    for (int j = 0; j <= i; ++j) {
      const Real original = entry(i, j);
      Real rest = original;
      for (int k = 0; k < j; ++k) rest -= entry(i, k) * entry(j, k);
      // The diagonal keeps its reciprocal.
      if (j == i) entry(i, i) = 1 / sqrt(Max()(rest, Real(smallest_pivot) * original));
      else forward -= (entry(i, j) = rest * entry(j, j)) * x(j);
    }
    x(i) = forward * entry(i, i);
  }
  for (int i = size - 1; i >= 0; --i) {
    Real rest = x(i);
    for (int k = i + 1; k < size; ++k) rest -= entry(k, i) * x(k);
    x(i) = rest * entry(i, i);
  }
}

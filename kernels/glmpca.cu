// GLM-PCA's work on a tile of cells x genes. gpunorm/embeddings/glmpca/model.py has the formulas.
#include "common.cuh"

// A block takes this many rows, and a thread a column at a time.
constexpr int SLAB = 16;
constexpr int TERMS_AT_ONCE = 32;
constexpr float LIMIT = 50;

struct Tile {
  ReadOnly<float> counts, thetas;
  long long n_rows;
  int width;
  bool poisson;  // which has no thetas
};

struct Terms {
  float loss, residual, weight;
};

__device__ inline Terms poisson_terms(float log_mean, float count) {
  log_mean = fminf(log_mean, LIMIT);
  const float mean = expf(fmaxf(log_mean, -LIMIT));
  return {mean - count * log_mean, count - mean, mean};
}

__device__ inline Terms negative_binomial_terms(float log_odds, float count, float theta) {
  const float odds = expf(fmaxf(-fabsf(log_odds), -LIMIT)), larger = 1 / (1 + odds);
  const float p = log_odds > 0 ? larger : odds * larger, q = log_odds > 0 ? odds * larger : larger;
  const float linear = log_odds > 0 ? theta * log_odds : -count * log_odds;
  return {(theta + count) * log1pf(odds) + linear, count * q - theta * p, theta * p};
}

// From the log means, which lack the intercepts of each row's batch, in one sweep over the tile:
// the loss by row, and by column for each slab; with `derivatives` also the residuals and, in place
// of the log means, the weights. A thread's or a warp's few losses are added up in float32.
__global__ void __launch_bounds__(256)
    likelihood_terms(Tile tile, float* __restrict__ log_means, const float* __restrict__ intercepts,
                     const int* __restrict__ codes, bool derivatives, float* __restrict__ residuals,
                     double* __restrict__ row_losses, float* __restrict__ column_losses) {
  __shared__ float of_warp[256 / WARP][SLAB];
  const long long first = (long long)blockIdx.x * SLAB;
  float of_row[SLAB] = {};
  for (int column = threadIdx.x; column < tile.width; column += blockDim.x) {
    const float theta = tile.poisson ? 1 : tile.thetas[column], log_theta = logf(theta);
    float log_mean[SLAB], count[SLAB];  // all loads first, so that they overlap
#pragma unroll
    for (int i = 0; i < SLAB; ++i) {
      const long long at = Min()(first + i, tile.n_rows - 1) * tile.width + column;
      log_mean[i] = log_means[at], count[i] = tile.counts[at];
    }
    float of_column = 0;
#pragma unroll
    for (int i = 0; i < SLAB; ++i) {
      if (first + i >= tile.n_rows) continue;
      log_mean[i] += intercepts[(long long)codes[first + i] * tile.width + column];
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
    const float loss = warp_reduce(of_row[i], Sum());
    if (lane() == 0) of_warp[threadIdx.x / WARP][i] = loss;
  }
  __syncthreads();
  if (threadIdx.x >= SLAB || first + threadIdx.x >= tile.n_rows) return;
  double loss = 0;
#pragma unroll 1
  for (int warp = 0; warp < (int)blockDim.x / WARP; ++warp) loss += of_warp[warp][threadIdx.x];
  row_losses[first + threadIdx.x] = loss;
}

// In place: sqrt(count + 3/8) - sqrt(mean + 3/8). A row's means are its size times its batch's shares.
__global__ void __launch_bounds__(256)
    root_excess(float* __restrict__ counts, const float* __restrict__ sizes,
                const float* __restrict__ shares, const int* __restrict__ codes, long long n_rows,
                int width) {
  const long long first = (long long)blockIdx.x * SLAB;
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float count[SLAB];  // all loads first, so that they overlap
#pragma unroll
    for (int i = 0; i < SLAB; ++i) count[i] = counts[Min()(first + i, n_rows - 1) * width + column];
#pragma unroll
    for (int i = 0; i < SLAB; ++i) {
      if (first + i >= n_rows) continue;
      const float mean = sizes[first + i] * shares[(long long)codes[first + i] * width + column];
      counts[(first + i) * width + column] = sqrtf(count[i] + 0.375f) - sqrtf(mean + 0.375f);
    }
  }
}

// Over a segment of rows: sums[segment, 0] of the residuals, and sums[segment, 1 + t] of the weights
// times term t. The design has a row a cell, padded with zeros. The grid is segments x columns x terms.
__global__ void __launch_bounds__(128)
    batch_sums(const float* __restrict__ residuals, const float* __restrict__ weights,
               const float* __restrict__ design, const long long* __restrict__ segments,
               int n_terms, int width, double* __restrict__ sums) {
  const int column = blockIdx.y * blockDim.x + threadIdx.x, first = blockIdx.z * TERMS_AT_ONCE;
  if (column >= width) return;
  float gradient = 0, of_term[TERMS_AT_ONCE] = {};
  const long long stop = segments[blockIdx.x + 1];
  for (long long row = segments[blockIdx.x]; row < stop; ++row) {
    const float weight = weights[row * width + column];
    const float* terms = design + row * gridDim.z * TERMS_AT_ONCE + first;
    if (first == 0) gradient += terms[0] * residuals[row * width + column];
#pragma unroll
    for (int t = 0; t < TERMS_AT_ONCE; ++t) of_term[t] += terms[t] * weight;
  }
  double* own = sums + (long long)blockIdx.x * (n_terms + 1) * width + column;
  if (first == 0) own[0] = gradient;
#pragma unroll
  for (int t = 0; t < TERMS_AT_ONCE; ++t)
    if (first + t < n_terms) own[(1LL + first + t) * width] = of_term[t];
}

// Takes the batches' intercepts out of entry (i, j <= i) of each gene's packed information, or with
// j = size out of its gradient i. What is left is a small difference, and so needs float64.
__global__ void __launch_bounds__(128)
    eliminate(const float* __restrict__ of_batch, const double* __restrict__ own_gradients,
              const double* __restrict__ inverses, int n_batches, int size, int width,
              double* __restrict__ information, double* __restrict__ gradients) {
  const int gene = blockIdx.x * blockDim.x + threadIdx.x;
  const long long i = blockIdx.y, j = blockIdx.z;
  if (gene >= width || (j > i && j < size)) return;
  double sum = 0;
  for (long long batch = 0; batch < n_batches; ++batch) {
    const float* cross = of_batch + (batch * (size + 1) + 1) * width + gene;
    const double other = j < size ? cross[j * width] : own_gradients[batch * width + gene];
    sum += cross[i * width] * inverses[batch * width + gene] * other;
  }
  if (j < size) information[(i * (i + 1) / 2 + j) * width + gene] -= sum;
  else gradients[i * width + gene] -= sum;
}

// sums[batch, gene] = how far the terms' steps lower the intercept's gradient.
__global__ void __launch_bounds__(128)
    substitute(const float* __restrict__ of_batch, const double* __restrict__ steps, int size,
               int width, double* __restrict__ sums) {
  const long long batch = blockIdx.x, gene = blockIdx.y * blockDim.x + threadIdx.x;
  if (gene >= width) return;
  double sum = 0;
  for (long long i = 0; i < size; ++i)
    sum += of_batch[(batch * (size + 1) + 1 + i) * width + gene] * steps[i * width + gene];
  sums[batch * width + gene] = sum;
}

struct Constants {
  double saturated;   // the loss at a mean equal to the count
  double normalizer;  // the part of the negative log-likelihood that has theta but no mean
};

// These are large beside the deviance that is left of them, and so need float64.
__device__ inline Constants constants_of(Tile tile, int column, double count) {
  if (tile.poisson) return {count - count * log(count), 0};
  const double theta = tile.thetas[column];
  return {theta * log1p(count / theta) + count * log1p(theta / count),
          lgamma(theta) - lgamma(count + theta)};
}

// table[count - 1, :, column] = the constants. A block takes a count.
__global__ void __launch_bounds__(256) constant_table(Tile tile, double* __restrict__ table) {
  for (int column = threadIdx.x; column < tile.width; column += blockDim.x) {
    const Constants own = constants_of(tile, column, blockIdx.x + 1);
    table[2LL * blockIdx.x * tile.width + column] = own.saturated;
    table[(2LL * blockIdx.x + 1) * tile.width + column] = own.normalizer;
  }
}

// sums[slab, :, column] = the constants' sums.
__global__ void __launch_bounds__(256)
    constant_terms(Tile tile, const double* __restrict__ table, int table_length,
                   double* __restrict__ sums) {
  const long long first = (long long)blockIdx.x * SLAB;
  for (int column = threadIdx.x; column < tile.width; column += blockDim.x) {
    double saturated = 0, normalizer = 0;
    for (long long row = first; row < Min()(first + SLAB, tile.n_rows); ++row) {
      const float count = tile.counts[row * tile.width + column];
      if (count == 0) continue;
      if (count <= table_length && count == floorf(count)) {
        const long long at = 2LL * (int(count) - 1) * tile.width + column;
        saturated += table[at];
        if (!tile.poisson) normalizer += table[at + tile.width];
      } else {
        const Constants own = constants_of(tile, column, count);
        saturated += own.saturated, normalizer += own.normalizer;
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

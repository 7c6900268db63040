// sctransform's fit of each gene alone. A warp takes a gene, and all of its lanes take each step.
// gpunorm/embeddings/sctransform/_cpu.py has the same functions, and describes the structure.
#include "common.cuh"

constexpr double COX_REID = 0.495, NEAR_POISSON = 1e-8, LOG_LIMIT = 36.841361487904734;
constexpr double TOLERANCE = 1e-9, SERIES_FROM_THETA = 10, SERIES_BELOW = 1e-3;
constexpr int MOST_STEPS = 200;

struct Summaries {
  ReadOnly<double> sizes, cell_weights, count_weights, values, repeats;
  ReadOnly<long long> offsets;
  int n_nodes, n_genes;
};

// (x - log(1 + x)) / x^2
__device__ double log_remainder(double x) {
  if (x >= SERIES_BELOW) return (x - log1p(x)) / (x * x);
  return 1. / 2 - x * (1. / 3 - x * (1. / 4 - x * (1. / 5 - x / 6)));
}

__device__ double rising_series(double count, double a) {
  const double u = 1 / (1 + a * count), u2 = u * u, u4 = u2 * u2, a2 = a * a;
  const double tail = (1 - u4) / 120 - a2 * ((1 - u4 * u2) / 252 - a2 * (1 - u4 * u4) / 240);
  return count * (count * log_remainder(a * count) - u / 2) - (1 - u2) / 12 + a2 * tail;
}

// The sum of k / (1 + a k) over k < count.
__device__ double rising_sum(double count, double a) {
  const double theta = 1 / a;
  if (theta >= SERIES_FROM_THETA) return rising_series(count, a);
  double shifted = theta, digammas = 0;
  for (; shifted < SERIES_FROM_THETA; shifted += 1)
    digammas += count / (shifted * (shifted + count));
  digammas += (count - rising_series(count, 1 / shifted) / shifted) / shifted;
  return theta * (count - theta * digammas);
}

// The derivative of the adjusted log-likelihood in log a.
__device__ __forceinline__ double score(const Summaries& genes, long long gene, double rate,
                                        double a) {
  double total = 0, weights = 0, squares = 0;
  const long long end = genes.offsets[gene + 1];
  for (long long at = genes.offsets[gene] + lane(); at < end; at += WARP)
    total += genes.repeats[at] * rising_sum(genes.values[at], a);
  for (int node = lane(); node < genes.n_nodes; node += WARP) {
    const double mean = rate * genes.sizes[node], x = a * mean, w = mean / (1 + x);
    const double cells = genes.cell_weights[node];
    const double bend = x < 1 ? mean * (w - mean * log_remainder(x)) : (log1p(x) / a - w) / a;
    total += cells * bend - genes.count_weights[gene * genes.n_nodes + node] * w;
    weights += cells * w;
    squares += cells * w * w;
  }
  return a * (warp_reduce(total, Sum()) +
              COX_REID * warp_reduce(squares, Sum()) / warp_reduce(weights, Sum()));
}

// Newton's method for each intercept at a fixed dispersion, from the value that it holds.
__global__ void __launch_bounds__(128)
    fit_intercepts(Summaries genes, const double* __restrict__ dispersions, double* intercepts) {
  const long long gene = warp_row();
  if (gene >= genes.n_genes) return;
  const double a = dispersions[gene];
  double b = intercepts[gene], low = -1e300, high = 1e300;
  for (int n_steps = 0; n_steps < MOST_STEPS; ++n_steps) {
    const double rate = exp(b);
    double excess = 0, slope = 0;
    for (int node = lane(); node < genes.n_nodes; node += WARP) {
      const double mean = rate * genes.sizes[node], u = 1 / (1 + a * mean);
      const double cells = genes.cell_weights[node];
      const double counts = genes.count_weights[gene * genes.n_nodes + node];
      excess += (counts - cells * mean) * u;
      slope += (cells + a * counts) * mean * u * u;
    }
    const double step = warp_reduce(excess, Sum()) / fabs(warp_reduce(slope, Sum()));
    if (!(fabs(step) >= TOLERANCE)) break;
    (step > 0 ? low : high) = b;
    b += fmax(fmin(step, 2.0), -2.0);
    if (!(low < b && b < high)) b = (low + high) / 2;
  }
  __syncwarp();  // every lane has read the start
  if (lane() == 0) intercepts[gene] = b;
}

// Climbs from the value that each dispersion holds to the nearest maximum, at a fixed intercept.
__global__ void __launch_bounds__(128)
    fit_dispersions(Summaries genes, const double* __restrict__ intercepts, double* dispersions) {
  const long long gene = warp_row();
  if (gene >= genes.n_genes) return;
  const double rate = exp(intercepts[gene]);
  double found = 0, at = log(dispersions[gene]);
  if (score(genes, gene, rate, NEAR_POISSON) >= 0) {
    double here = score(genes, gene, rate, exp(at)), before = at, there = here;
    const double stride = here > 0 ? 1 : -1;
    while (here * stride > 0 && fabs(at) < LOG_LIMIT) {
      before = at;
      there = here;
      at = fmax(fmin(at + stride, LOG_LIMIT), -LOG_LIMIT);
      here = score(genes, gene, rate, exp(at));
    }
    for (int n_steps = 0; n_steps < MOST_STEPS && here * there < 0; ++n_steps) {
      const double step = (before - at) * here / (here - there);
      if (fabs(step) < TOLERANCE) break;
      const double next = score(genes, gene, rate, exp(at + step));
      if (next * here < 0) {
        before = at;
        there = here;
      } else {
        there *= next / here < 1 ? 1 - next / here : 0.5;
      }
      at += step;
      here = next;
    }
    found = exp(at);
  }
  __syncwarp();  // every lane has read the start
  if (lane() == 0) dispersions[gene] = found;
}

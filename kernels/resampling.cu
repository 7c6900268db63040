// The random split of counts. gpunorm/matrix/_cpu_split.py makes the same draws.
#include "common.cuh"

// Larger counts are split by the normal approximation.
constexpr int MOST_TOSSES = 64;
constexpr unsigned long long STEP = 0x9E3779B97F4A7C15ull;

// A step of SplitMix64.
__device__ inline unsigned long long mixed(unsigned long long bits) {
  bits += STEP;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}

__device__ inline double uniform(unsigned long long key, int number) {
  return (unsigned)(mixed(key + number * STEP) >> 32) / 4294967296.0;
}

__device__ double first_half(double count, double tilt, unsigned long long key) {
  const double whole = floor(count), chance = key & 1 ? 0.5 + tilt : 0.5 - tilt;
  const double fraction = key & 2 ? count - whole : 0;
  if (whole <= MOST_TOSSES) {
    int heads = 0;
    for (int toss = 0; toss < (int)whole; ++toss) heads += uniform(key, toss) < chance;
    return heads + fraction;
  }
  double normal = -6;
  for (int term = 0; term < 12; ++term) normal += uniform(key, term);
  const double drawn = whole * chance + normal * sqrt(whole * chance * (1 - chance));
  return fmin(fmax(floor(drawn + 0.5), 0.0), whole) + fraction;
}

// A warp takes a row.
template <class Value>
__global__ void split_rows(const Value* __restrict__ values, const int* __restrict__ genes,
                           const long long* __restrict__ starts,
                           const long long* __restrict__ ends, long long n_rows,
                           const long long* __restrict__ cells,
                           const long long* __restrict__ half_starts, long long seed,
                           const double* __restrict__ tilts, int second,
                           Value* __restrict__ half_values, int* __restrict__ half_genes) {
  const long long row = warp_row();
  if (row >= n_rows) return;
  const unsigned long long cell_key = mixed(seed + cells[row] * STEP);
  const long long shift = half_starts[row] - starts[row];
  for (long long entry = starts[row] + lane(); entry < ends[row]; entry += WARP) {
    const int gene = genes[entry];
    const double count = values[entry];
    const double first = first_half(count, tilts[gene], mixed(cell_key + gene * STEP));
    half_values[entry + shift] = (Value)(second ? count - first : first);
    half_genes[entry + shift] = gene;
  }
}

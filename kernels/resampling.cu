// The random split of counts. gpunorm/matrix/_cpu.py makes the same draws.
#include "common.cuh"
#include "random.cuh"

// Larger counts are split by the normal approximation.
constexpr int MOST_TOSSES = 64;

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

struct Split {
  long long seed;
  ReadOnly<double> tilts;
  bool second;
};

// The rows that are written.
template <class Value> struct Half {
  Value* values;
  int* genes;
  ReadOnly<long long> starts;
};

// A warp takes a row.
template <class Value>
__global__ void split_rows(Rows<Value> rows, const long long* __restrict__ cells, Split split,
                           Half<Value> half) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const unsigned long long cell_key = mixed(split.seed + cells[row] * STEP);
  const long long shift = half.starts[row] - rows.starts[row];
  for (const long long entry : warp_entries(rows, row)) {
    const int gene = rows.genes[entry];
    const double count = rows.values[entry];
    const double first = first_half(count, split.tilts[gene], mixed(cell_key + gene * STEP));
    half.values[entry + shift] = (Value)(split.second ? count - first : first);
    half.genes[entry + shift] = gene;
  }
}

// Divides counts by their cell's size factor, and takes log(1 + x). A warp takes a row.
#include "common.cuh"

__device__ inline float log_one_plus(float x) { return log1pf(x); }
__device__ inline double log_one_plus(double x) { return log1p(x); }

template <class Value, class Real>
__global__ void scale_rows(Rows<Value> rows, const double* __restrict__ multipliers, bool take_log,
                           Real* __restrict__ out) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const Real multiplier = multipliers[row];
  const auto scaled = [&](long long entry) { return Real(rows.values[entry]) * multiplier; };
  const Entries entries = warp_entries(rows, row);
  if (take_log)
    for (const long long entry : entries) out[entry] = log_one_plus(scaled(entry));
  else
    for (const long long entry : entries) out[entry] = scaled(entry);
}

// The same values, of the genes that have a column, in a zeroed rows x width matrix.
template <class Value, class Real>
__global__ void spread_rows(Rows<Value> rows, const double* __restrict__ multipliers, bool take_log,
                            const int* __restrict__ columns, int width, Real* __restrict__ out) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const Real multiplier = multipliers[row];
  for (const long long entry : warp_entries(rows, row)) {
    const int column = columns[rows.genes[entry]];
    if (column < 0) continue;
    const Real scaled = Real(rows.values[entry]) * multiplier;
    out[row * width + column] = take_log ? log_one_plus(scaled) : scaled;
  }
}

// The next two take runs of values without their genes, so that they serve dense rows too.
template <class Value>
__global__ void sum_runs(const Value* __restrict__ values, const long long* __restrict__ starts,
                         const long long* __restrict__ ends, long long n_rows,
                         double* __restrict__ totals) {
  const long long row = warp_row();
  if (row >= n_rows) return;
  double total = 0;
  for (long long entry = starts[row] + lane(); entry < ends[row]; entry += WARP)
    total += values[entry];
  total = warp_reduce(total, Sum());
  if (lane() == 0) totals[row] = total;
}

template <class Real>
__global__ void scale_runs(Real* __restrict__ values, const long long* __restrict__ starts,
                           const long long* __restrict__ ends, long long n_rows,
                           const double* __restrict__ multipliers) {
  const long long row = warp_row();
  if (row >= n_rows) return;
  const Real multiplier = multipliers[row];
  for (long long entry = starts[row] + lane(); entry < ends[row]; entry += WARP)
    values[entry] *= multiplier;
}

// Marks the genes that exceed their cell's limit anywhere.
template <class Value>
__global__ void mark_large(Rows<Value> rows, const double* __restrict__ limits, int* marks) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const double limit = limits[row];
  for (const long long entry : warp_entries(rows, row))
    if (rows.values[entry] > limit) atomicOr(&marks[rows.genes[entry]], 1);
}

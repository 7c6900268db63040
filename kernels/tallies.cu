// What quality control adds up for each cell and gene; see gpunorm/stats/_cpu_tallies.py.
// Rows that are `whole` hold every gene in order, and their `genes` are not read.
#include "common.cuh"

template <class Value> __device__ bool is_detected(Value value, bool any_sign) {
  return any_sign ? value != 0 : value > 0;
}

// Integers in the order of the values.
template <class Bits> __device__ Bits flipped(Bits bits) {
  return bits < 0 ? bits ^ Bits(~0ULL >> (65 - 8 * sizeof(Bits))) : bits;
}
__device__ inline long long key_of(int value) { return value; }
__device__ inline long long key_of(float value) { return flipped(__float_as_int(value)); }
__device__ inline long long key_of(double value) { return flipped(__double_as_longlong(value)); }
// The second argument names the type.
__device__ inline int value_of(long long key, int) { return key; }
__device__ inline float value_of(long long key, float) { return __int_as_float(flipped(int(key))); }
__device__ inline double value_of(long long key, double) {
  return __longlong_as_double(flipped(key));
}

// The key of a row's rank-th largest entry, which lies from `low` to `high`. Each step halves that
// range and narrows it to keys that occur, so counts take only a few.
template <class Value>
__device__ long long key_at_rank(Rows<Value> rows, long long row, int rank, long long low,
                                 long long high) {
  while (low < high) {
    const long long middle = (low & high) + ((low ^ high) >> 1);
    long long above = high, below = low;
    int n_above = 0;
    for (const long long entry : warp_entries(rows, row)) {
      const long long key = key_of(rows.values[entry]);
      n_above += key > middle;
      if (key > middle) above = Min()(above, key);
      else below = Max()(below, key);
    }
    if (warp_reduce(n_above, Sum()) >= rank) low = warp_reduce(above, Min());
    else high = warp_reduce(below, Max());
  }
  return low;
}

// The sum of the `rank` largest entries, of which the least has that key.
template <class Value>
__device__ double sum_down_to(Rows<Value> rows, long long row, int rank, long long key) {
  double total = 0;
  int n_above = 0;
  for (const long long entry : warp_entries(rows, row)) {
    const Value value = rows.values[entry];
    if (key_of(value) > key) total += value, ++n_above;
  }
  const int n_tied = rank - warp_reduce(n_above, Sum());
  return warp_reduce(total, Sum()) + n_tied * double(value_of(key, Value()));
}

// A warp takes a row.
template <class Value>
__global__ void tally_cells(Rows<Value> rows, bool whole, bool any_sign,
                            const bool* __restrict__ sets, int n_sets,
                            const int* __restrict__ ranks, int n_ranks, double* __restrict__ out) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const long long start = rows.starts[row];
  out += row * (2 + n_sets + n_ranks);
  double total = 0;
  int n_detected = 0, n_positive = 0;
  long long low = 0x7fffffffffffffffLL, high = -low;
  for (const long long entry : warp_entries(rows, row)) {
    const Value value = rows.values[entry];
    total += value;
    n_detected += is_detected(value, any_sign);
    n_positive += value > 0;
    low = Min()(low, key_of(value));
    high = Max()(high, key_of(value));
  }
  total = warp_reduce(total, Sum());
  n_detected = warp_reduce(n_detected, Sum());
  if (lane() == 0) out[0] = total, out[1] = n_detected;

  for (int set = 0; set < n_sets; ++set) {
    const bool* members = sets + (long long)set * rows.n_genes;
    double of_set = 0;
    for (const long long entry : warp_entries(rows, row))
      if (members[whole ? entry - start : rows.genes[entry]]) of_set += rows.values[entry];
    of_set = warp_reduce(of_set, Sum());
    if (lane() == 0) out[2 + set] = of_set;
  }

  if (n_ranks == 0) return;
  n_positive = warp_reduce(n_positive, Sum());
  low = warp_reduce(low, Min());
  high = warp_reduce(high, Max());
  const int n_absent = rows.n_genes - (int)(rows.ends[row] - start);
  for (int index = 0; index < n_ranks; ++index) {
    // The zeros that are not stored rank between the positive entries and the others.
    const int rank = Max()(Min()(ranks[index], n_positive), ranks[index] - n_absent);
    double top = total == total ? 0 : total;
    if (rank > 0 && total == total) {
      low = key_at_rank(rows, row, rank, low, high);  // the ranks descend, so their keys ascend
      top = sum_down_to(rows, row, rank, low);
    }
    if (lane() == 0) out[2 + n_sets + index] = top;
  }
}

// sums[segment, column, gene], where the columns are those wanted of totals and detections.
// A block takes a segment, a row at a time.
template <class Value>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    tally_genes(Rows<Value> rows, bool whole, bool any_sign, bool wants_totals,
                bool wants_detections, const long long* __restrict__ offsets, double* sums) {
  double* totals = sums + (long long)blockIdx.x * (wants_totals + wants_detections) * rows.n_genes;
  double* detections = wants_totals ? totals + rows.n_genes : totals;
  for (long long row = offsets[blockIdx.x]; row < offsets[blockIdx.x + 1]; ++row) {
    const long long start = rows.starts[row];
    for (const long long entry : block_entries(rows, row)) {
      const Value value = rows.values[entry];
      if (value == 0) continue;
      const int gene = whole ? (int)(entry - start) : rows.genes[entry];
      if (wants_totals) totals[gene] += value;
      if (wants_detections && is_detected(value, any_sign)) detections[gene] += 1;
    }
    __syncthreads();  // the next row may hold the same genes
  }
}

// Sums over rows and genes, and the pass that tells whether a matrix holds counts.
// Where not said otherwise, a warp takes a row.
#include "segments.cuh"

// As in gpunorm/matrix/rows.py.
constexpr int NEGATIVE = 1, FRACTIONAL = 2, GENE_OUT_OF_RANGE = 4, MAYBE_DUPLICATE = 8,
              HAS_ONE = 16;

// Whether two entries of a row mark the same bit of the warp's bitmap.
__device__ bool may_repeat_a_gene(ReadOnly<int> genes, long long start, long long end, int words) {
  extern __shared__ unsigned bitmaps[];
  unsigned* bitmap = bitmaps + threadIdx.x / WARP * words;
  for (int word = lane(); word < words; word += WARP) bitmap[word] = 0;
  __syncwarp();
  bool repeated = false;
  for (long long entry = start + lane(); entry < end; entry += WARP) {
    const unsigned gene = genes[entry], bit = 1u << (gene % 32);
    repeated |= (atomicOr(&bitmap[gene / 32 % words], bit) & bit) != 0;
  }
  return __any_sync(ALL_LANES, repeated);
}

__device__ inline bool is_whole(int) { return true; }
template <class Real> __device__ bool is_whole(Real value) { return value == floor(value); }

template <class Value>
__global__ void survey_rows(Rows<Value> rows, int bitmap_words, double* __restrict__ totals,
                            int* __restrict__ flags) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const long long start = rows.starts[row], end = rows.ends[row];
  double total = 0;
  int found = 0;
  bool unordered = false;
  for (long long entry = start + lane(); entry < end; entry += WARP) {
    const Value value = rows.values[entry];
    const int gene = rows.genes[entry];
    total += value;
    if (value == 1) found |= HAS_ONE;
    if (value < 0) found |= NEGATIVE;
    if (!is_whole(value)) found |= FRACTIONAL;
    if (gene < 0 || gene >= rows.n_genes) found |= GENE_OUT_OF_RANGE;
    unordered |= entry > start && rows.genes[entry - 1] >= gene;
  }
  total = warp_reduce(total, Sum());
  found = warp_reduce(found, Or());
  if (__any_sync(ALL_LANES, unordered) && may_repeat_a_gene(rows.genes, start, end, bitmap_words))
    found |= MAYBE_DUPLICATE;
  if (lane() == 0) {
    totals[row] = total;
    flags[row] = found;
  }
}

template <class Value>
__global__ void row_totals(Rows<Value> rows, const double* __restrict__ gene_weights,
                           double* __restrict__ totals) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  double total = 0;
#pragma unroll 16  // left to itself, the compiler takes too many registers for full occupancy
  for (const long long entry : warp_entries(rows, row))
    total += rows.values[entry] * gene_weights[rows.genes[entry]];
  total = warp_reduce(total, Sum());
  if (lane() == 0) totals[row] = total;
}

// sums[segment, gene] += the segment's values of that gene, each times its row's weight.
template <class Value>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    weighted_gene_sums(Rows<Value> rows, const double* __restrict__ weights,
                       const long long* __restrict__ offsets, double* sums) {
  add_by_gene<1>(rows, offsets, sums, [&](long long row) {
    return [weight = weights[row]](double value, int, double* sum) { *sum += value * weight; };
  });
}

// totals[group, column] += sums[segment, column] for each of the group's segments, in order.
// A thread takes an entry of the totals.
__global__ void add_segments(const double* __restrict__ sums, const long long* __restrict__ offsets,
                             long long n_groups, long long width, double* __restrict__ totals) {
  const long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  const long long group = index / width, column = index % width;
  if (group >= n_groups) return;
  double total = totals[index];
  for (long long segment = offsets[group]; segment < offsets[group + 1]; ++segment)
    total += sums[segment * width + column];
  totals[index] = total;
}

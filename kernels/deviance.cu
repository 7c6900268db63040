// The sums over non-zeros from which each gene's deviance follows.
#include "common.cuh"

// sums[segment, gene] += (count, the count's term of the saturated log-likelihood).
// A block takes a segment of rows, a row at a time.
template <class Value>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    saturated_sums(Rows<Value> rows, const double* __restrict__ totals,
                   const long long* __restrict__ offsets, bool binomial, double* sums) {
  double2* pairs = reinterpret_cast<double2*>(sums) + (long long)blockIdx.x * rows.n_genes;
  for (long long row = offsets[blockIdx.x]; row < offsets[blockIdx.x + 1]; ++row) {
    const double total = totals[row];
    const long long end = total == 0 ? 0 : rows.ends[row];
    for (long long entry = rows.starts[row] + threadIdx.x; entry < end; entry += blockDim.x) {
      // No branch skips these loads, so the logarithms are taken while they are under way.
      const double count = rows.values[entry];
      double2& pair = pairs[rows.genes[entry]];
      const double2 before = pair;
      const double share = count == 0 ? 1 : count / total;
      double term = count * log(share);
      if (binomial && share < 1) term += (total - count) * log1p(-share);
      pair = make_double2(before.x + count, before.y + term);
    }
    __syncthreads();  // the next row may hold the same genes
  }
}

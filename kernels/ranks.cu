// Ranks within dense rows. gpunorm/factors/clustering/ranks.py says what they are for.
#include "common.cuh"

// How many of the ascending values are below the limit or, with `or_equal`, not above it.
__device__ inline int count_below(const double* ordered, int width, double limit, bool or_equal) {
  int low = 0, high = width;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (ordered[middle] < limit || (or_equal && ordered[middle] == limit))
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

// out[row, column] = the number of smaller counts in the row, less that of larger ones.
// `ordered` holds each row's counts in ascending order. A block takes a row.
__global__ void __launch_bounds__(256)
    rank_rows(const double* __restrict__ counts, const double* __restrict__ ordered, int width,
              double* __restrict__ out) {
  const long long first = static_cast<long long>(blockIdx.x) * width;
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    const double count = counts[first + column];
    out[first + column] = count_below(ordered + first, width, count, false) +
                          count_below(ordered + first, width, count, true) - width;
  }
}

// Counts and copies the entries of the genes whose column is not -1. A warp takes a row.
#include "common.cuh"

// A row with a gene out of range gets the length -1.
template <class Value>
__global__ void count_chosen(Rows<Value> rows, const int* __restrict__ columns,
                             long long* __restrict__ lengths) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  int length = 0;
  bool stray = false;
  for (const long long entry : warp_entries(rows, row)) {
    const unsigned gene = rows.genes[entry];
    if (gene < (unsigned)rows.n_genes) length += columns[gene] >= 0;
    else stray = true;
  }
  length = warp_reduce(length, Sum());
  stray = __any_sync(ALL_LANES, stray);
  if (lane() == 0) lengths[row] = stray ? -1 : length;
}

// The entries keep their order. With `keep_all`, the columns are not read.
template <class Value>
__global__ void copy_chosen(Rows<Value> rows, const int* __restrict__ columns, bool keep_all,
                            const long long* __restrict__ starts, Value* __restrict__ values,
                            int* __restrict__ genes) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const long long end = rows.ends[row];
  long long filled = starts[row];
  for (long long first = rows.starts[row]; first < end; first += WARP) {
    const long long entry = first + lane();
    int column = -1;
    if (entry < end) column = keep_all ? rows.genes[entry] : columns[rows.genes[entry]];
    const bool is_chosen = entry < end && (keep_all || column >= 0);
    const unsigned chosen = warp_reduce(int(unsigned(is_chosen) << lane()), Sum());  // a bit a lane
    if (is_chosen) {
      const long long place = filled + __popc(chosen & ((1u << lane()) - 1));
      values[place] = rows.values[entry];
      genes[place] = column;
    }
    filled += __popc(chosen);
  }
}

// Pooled size factors: sums along the ring, and each pool's median ratio.
//
// The sums are 64-bit integers, which resolve more than float64 would and are fast on every card.
// Their high and low words lie apart, since the high ones alone nearly settle a median.
#include "common.cuh"

// A stretch of one group's ring; a row of the table that gpunorm/factors/pooling/design.py makes.
// Its prefix sums are n_cells + 1 rows, of which the first is zero. A row has the high words of all
// genes, and then their low words, each padded with zeros to whole quads of four.
struct Arc {
  long long group, first_row, ring_length, first_place, n_starts, n_cells, width;
  __device__ int padded_width() const { return ((int)width + 3) & ~3; }
};

__device__ inline long long load_sum(const int* high, int padded_width) {
  return (long long)*high << 32 | (unsigned)high[padded_width];
}

__device__ inline void store_sum(int* high, int padded_width, long long sum) {
  *high = sum >> 32, high[padded_width] = (int)sum;
}

__device__ inline Arc arc_of_block(ReadOnly<long long> table) {
  const ReadOnly<long long> fields = {table.first + 7 * blockIdx.y};
  return {fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6]};
}

// The table of arcs; where each one's prefix sums start; and what a ratio of 1 counts in them.
struct Layout {
  ReadOnly<long long> arcs, offsets;
  ReadOnly<double> ticks;
};

// A ratio is a count times both weights. `columns` is groups x genes, and the weights of a group's
// columns start at `of_genes[firsts[group]]`.
struct Weights {
  ReadOnly<double> of_cells, of_genes;
  ReadOnly<long long> firsts;
  ReadOnly<int> columns;
};

// columns[group, gene] = the gene's place in the group's row. A warp takes a group.
template <class Value> __global__ void number_genes(Rows<Value> kept, int* __restrict__ columns) {
  const long long group = warp_row();
  if (group >= kept.n_rows) return;
  const long long first = kept.starts[group];
  for (const long long entry : warp_entries(kept, group))
    columns[group * kept.n_genes + kept.genes[entry]] = entry - first;
}

// Writes each cell's ratios to the group's profile into its row of the zeroed prefix sums.
// Grid: (cells of the longest arc, arcs).
template <class Value>
__global__ void scatter_ratios(Rows<Value> rows, Weights weights, Layout layout,
                               int* __restrict__ prefix) {
  const Arc arc = arc_of_block(layout.arcs);
  if (blockIdx.x >= arc.n_cells) return;
  const long long row = arc.first_row + (arc.first_place + blockIdx.x) % arc.ring_length;
  const double weight = weights.of_cells[row] * layout.ticks[blockIdx.y];
  const long long first = weights.firsts[arc.group];
  const int padded = arc.padded_width();
  int* ratios = prefix + layout.offsets[blockIdx.y] + (blockIdx.x + 1LL) * 2 * padded;
#pragma unroll 4
  for (const long long entry : block_entries(rows, row)) {
    const int column = weights.columns[arc.group * rows.n_genes + rows.genes[entry]];
    if (column < 0) continue;
    const double ratio = rows.values[entry] * weight * weights.of_genes[first + column];
    store_sum(ratios + column, padded, (long long)ratio);
  }
}

// Turns those rows into running sums. A thread takes a gene. Grid: (blocks of genes, arcs).
__global__ void accumulate_ratios(Layout layout, int* prefix) {
  constexpr int LOADS_IN_FLIGHT = 8;
  const Arc arc = arc_of_block(layout.arcs);
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= arc.width) return;
  const int padded = arc.padded_width(), stride = 2 * padded;
  int* ratios = prefix + layout.offsets[blockIdx.y] + stride + column;
  long long sum = 0;
  for (long long left = arc.n_cells; left > 0; left -= LOADS_IN_FLIGHT) {
    long long loaded[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
      loaded[i] = i < left ? load_sum(ratios + i * stride, padded) : 0;
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      sum += loaded[i];
      if (i < left) store_sum(ratios + i * stride, padded, sum);
    }
    ratios += LOADS_IN_FLIGHT * stride;
  }
}

constexpr long long NO_LIMIT = 0x7000000000000000LL;  // above all keys

// One pool's ratios, in ticks, are its keys. The padding adds keys of zero.
// A key's rough word is the difference of the sums' high words: its own high word, or one more. So
// it tells on which side of a pivot the key lies, unless it is the pivot's high word or one more.
// A thread only ever looks at the quads threadIdx.x, threadIdx.x + blockDim.x, ...
struct Pool {
  const int *before, *after;  // the prefix sums at its two ends
  int width, n_quads;
  int4* cached;  // in shared memory, the rough words of the first quads
  int n_cached;

  __device__ long long key(int gene) const {
    return load_sum(after + gene, 4 * n_quads) - load_sum(before + gene, 4 * n_quads);
  }

  __device__ int4 rough_words(int quad) const {
    const int4 end = ((const int4*)after)[quad], start = ((const int4*)before)[quad];
    return make_int4(end.x - start.x, end.y - start.y, end.z - start.z, end.w - start.w);
  }

  // Two quads at a time keep more loads in flight.
  __device__ void cache_words() const {
#pragma unroll 1
    for (int quad = threadIdx.x; quad < n_cached; quad += 2 * blockDim.x) {
      const int next = quad + blockDim.x < n_cached ? quad + blockDim.x : quad;
      const int4 first = rough_words(quad), second = rough_words(next);
      cached[quad] = first, cached[next] = second;
    }
  }

  // Calls visit(first gene, gaps) for this thread's quads. A gap is a rough word less `origin`.
  template <class Visit> __device__ void for_quads(int origin, Visit visit) const {
    const auto visit_words = [&](int quad, int4 words) {
      const int gaps[4] = {words.x - origin, words.y - origin, words.z - origin, words.w - origin};
      visit(4 * quad, gaps);
    };
    int quad = threadIdx.x;
#pragma unroll 1
    for (; quad < n_cached; quad += blockDim.x) visit_words(quad, cached[quad]);
#pragma unroll 1
    for (; quad < n_quads; quad += blockDim.x) visit_words(quad, rough_words(quad));
  }

  // Calls visit(key) for those of a quad whose gap is from 0 to `most`. Most quads have none.
  template <class Visit>
  __device__ void keys_within(int gene, const int (&gaps)[4], unsigned most, Visit visit) const {
    const unsigned first = Min()((unsigned)gaps[0], (unsigned)gaps[1]);
    if (Min()(first, Min()((unsigned)gaps[2], (unsigned)gaps[3])) > most) return;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if ((unsigned)gaps[i] <= most) visit(key(gene + i));
  }

  __device__ int count_below(long long pivot) const {
    int count = 0;
    for_quads(pivot >> 32, [&](int gene, const int (&gaps)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) count += (unsigned)gaps[i] >> 31;  // if it is negative
      keys_within(gene, gaps, 1, [&](long long key) { count += key < pivot; });
    });
    return block_reduce(count, Sum());
  }

  // The keys next below the pivot and next at or above it.
  __device__ void neighbours(long long pivot, long long& below, long long& above) const {
    // How far this warp's nearest words lie beyond the two undecided ones, on either side.
    // As an unsigned number, a distance on the wrong side is larger than all on the right one.
    const int word = pivot >> 32;
    unsigned down = word, up = (NO_LIMIT >> 32) - word;
    for_quads(word, [&](int, const int (&gaps)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        down = Min()(down, (unsigned)(-1 - gaps[i])), up = Min()(up, (unsigned)(gaps[i] - 2));
    });
    // A word that lies one further may still have the nearer key.
    const int lowest = word - 2 - (int)warp_reduce(down, Min());
    const int highest = word + 3 + (int)warp_reduce(up, Min());
    below = 0, above = NO_LIMIT;
    for_quads(lowest, [&](int gene, const int (&gaps)[4]) {
      keys_within(gene, gaps, highest - lowest, [&](long long key) {
        if (key < pivot) below = Max()(below, key);
        else above = Min()(above, key);
      });
    });
    below = block_reduce(below, Max());
    above = block_reduce(above, Min());
  }
};

// Twice the exact median. Counting passes close in from the guess on a pivot that has half of the
// keys below it, or on a single key that many genes share. Every thread takes the same branches.
__device__ long long doubled_median(const Pool& pool, long long pivot, long long spacing,
                                    long long widest_spacing) {
  constexpr int INTERPOLATED_PASSES = 10;
  const int n_keys = 4 * pool.n_quads, padding = n_keys - pool.width;
  const int half = padding + pool.width / 2;
  long long low = 0, high = NO_LIMIT;
  int below_low = padding, below_high = n_keys;
  for (int pass = 0; high - low > 1; ++pass) {
    pivot = Min()(Max()(pivot, low + 1), high - 1);
    const int count = pool.count_below(pivot);
    if (count == half) {
      long long below, above;
      pool.neighbours(pivot, below, above);
      return above + (pool.width % 2 ? above : below);
    }
    if (count < half) low = pivot, below_low = count;
    else high = pivot, below_high = count;

    if (low == 0 && pass >= 3) {
      pivot = 1;  // tests for a median of zero
    } else if (low == 0 || high == NO_LIMIT) {
      pivot += (half - count) * spacing;
      spacing = Min()(2 * spacing, widest_spacing);
    } else {
      // In 65,536ths. Converting 64-bit integers to floats is as slow as float64 is.
      const bool interpolate = pass < INTERPOLATED_PASSES || pass % 4 == 0;
      const float between = float(half - below_low) / (below_high - below_low);
      const int share = 65536 * (interpolate ? between : 0.5f);
      const long long span = high - low;
      pivot = low + (span >> 16) * share + ((span & 0xffff) * share >> 16);
    }
  }
  return 2 * low;
}

// medians[size, row] = the median ratio of the pool of that size that starts at that row.
// A block takes `run` neighbouring pools of one size, each median being the guess at the next.
// Grid: (sizes x runs of the longest arc, arcs), so that blocks side by side read the same rows.
// Told that four blocks fill a multiprocessor, ptxas does not spill registers to fit more.
__global__ void __launch_bounds__(256, 4)
    pool_medians(const int* __restrict__ prefix, Layout layout,
                 const long long* __restrict__ sizes, int n_sizes, int run, int most_quads,
                 long long n_rows, double* __restrict__ medians) {
  extern __shared__ int4 quads[];
  const Arc arc = arc_of_block(layout.arcs);
  const int size_index = blockIdx.x % n_sizes, width = arc.width;
  const long long size = sizes[size_index], first = (long long)(blockIdx.x / n_sizes) * run;
  if (size > arc.ring_length) return;
  const int padded = arc.padded_width(), n_quads = padded / 4;
  prefix += layout.offsets[blockIdx.y];
  const double half_tick = 0.5 / layout.ticks[blockIdx.y];
  long long guess = size * (long long)layout.ticks[blockIdx.y];
  // The keys between two neighbouring ranks, were the ratios spread over a factor of two.
  const long long spacing = guess / 3 * 2 / width + 1, widest_spacing = (1LL << 61) / width;
  for (long long start = first; start < Min()(first + run, arc.n_starts); ++start) {
    const int *before = prefix + start * 2 * padded, *after = before + size * 2 * padded;
    const Pool pool{before, after, width, n_quads, quads, min(n_quads, most_quads)};
    pool.cache_words();
    const long long doubled = doubled_median(pool, guess, spacing, widest_spacing);
    guess = doubled / 2;
    if (threadIdx.x == 0)
      medians[size_index * n_rows + arc.first_row + arc.first_place + start] = doubled * half_tick;
  }
}

// excess[row] = the sum of (median - size) over the pools that hold the row. A thread takes a row.
// Grid: (blocks of starts of the longest arc, arcs).
__global__ void pool_excess(const double* __restrict__ medians, const long long* __restrict__ arcs,
                            const long long* __restrict__ sizes, int n_sizes, long long n_rows,
                            double* __restrict__ excess) {
  const Arc arc = arc_of_block({arcs});
  const long long start = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (start >= arc.n_starts) return;
  const long long place = arc.first_place + start;
  double sum = 0;
  for (int index = 0; index < n_sizes && sizes[index] <= arc.ring_length; ++index) {
    const double* ring = medians + index * n_rows + arc.first_row;
    const double size = sizes[index];
    for (long long first = place - sizes[index] + 1; first <= place; ++first)
      sum += ring[first < 0 ? first + arc.ring_length : first] - size;
  }
  excess[arc.first_row + place] = sum;
}

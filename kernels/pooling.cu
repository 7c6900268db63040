// Pooled size factors: sums along the ring, and each pool's median ratio.
//
// The sums are 64-bit integers, which resolve more than float64 would and are fast on every card.
#include "common.cuh"

// A stretch of one group's ring; a row of the table that gpunorm/factors/pooling/design.py makes.
// Its prefix sums are a (n_cells + 1) x width matrix whose first row is zero.
struct Arc {
  long long group, first_row, ring_length, first_place, n_starts, n_cells, width;
};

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
                               long long* __restrict__ prefix) {
  const Arc arc = arc_of_block(layout.arcs);
  if (blockIdx.x >= arc.n_cells) return;
  const long long row = arc.first_row + (arc.first_place + blockIdx.x) % arc.ring_length;
  const double weight = weights.of_cells[row] * layout.ticks[blockIdx.y];
  const long long first = weights.firsts[arc.group];
  long long* ratios = prefix + layout.offsets[blockIdx.y] + (blockIdx.x + 1) * arc.width;
#pragma unroll 4
  for (const long long entry : block_entries(rows, row)) {
    const int column = weights.columns[arc.group * rows.n_genes + rows.genes[entry]];
    if (column < 0) continue;
    ratios[column] = (long long)(rows.values[entry] * weight * weights.of_genes[first + column]);
  }
}

// Turns those rows into running sums. A thread takes a gene. Grid: (blocks of genes, arcs).
__global__ void accumulate_ratios(Layout layout, long long* prefix) {
  constexpr int LOADS_IN_FLIGHT = 8;
  const Arc arc = arc_of_block(layout.arcs);
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= arc.width) return;
  long long* ratios = prefix + layout.offsets[blockIdx.y] + arc.width + column;
  long long sum = 0;
  for (long long first = 0; first < arc.n_cells; first += LOADS_IN_FLIGHT) {
    long long loaded[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
      loaded[i] = first + i < arc.n_cells ? ratios[(first + i) * arc.width] : 0;
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      sum += loaded[i];
      if (first + i < arc.n_cells) ratios[(first + i) * arc.width] = sum;
    }
  }
}

// One pool's ratios, in ticks, are its keys.
// A thread only ever looks at the genes threadIdx.x, threadIdx.x + blockDim.x, ...
struct Pool {
  const long long *before, *after;  // the prefix sums at its two ends
  int width;
  // In shared memory, the high words of the first keys. A quad holds four of one thread's, which
  // keeps eight loads in flight when it is filled, and is read back by one.
  int4* quads;
  int n_quads;  // a multiple of blockDim.x

  __device__ long long key(int gene) const { return after[gene] - before[gene]; }

  __device__ static int first_gene(int quad) { return 4 * quad - 3 * threadIdx.x; }
  __device__ int first_uncached_gene() const { return 4 * n_quads + threadIdx.x; }

  __device__ void cache_keys() const {
    constexpr int ABOVE_ALL = 0x7fffffff;
    const int step = blockDim.x;
#pragma unroll 1
    for (int quad = threadIdx.x; quad < n_quads; quad += step) {
      int words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int gene = first_gene(quad) + i * step, word = key(min(gene, width - 1)) >> 32;
        words[i] = gene < width ? word : ABOVE_ALL;
      }
      quads[quad] = make_int4(words[0], words[1], words[2], words[3]);
    }
  }

  __device__ int count_below(long long pivot) const {
    int count = 0, gene = threadIdx.x;
    if ((pivot & 0xffffffffLL) == 0) {
      const int word = pivot >> 32;
      for (int quad = threadIdx.x; quad < n_quads; quad += blockDim.x) {
        const int4 words = quads[quad];
        count += (words.x < word) + (words.y < word) + (words.z < word) + (words.w < word);
      }
      gene = first_uncached_gene();
    }
    for (; gene < width; gene += blockDim.x) count += key(gene) < pivot;
    return block_reduce(count, Sum());
  }

  // The keys next below the pivot and next at or above it, which must lie in [low, high].
  __device__ void neighbours(long long pivot, long long low, long long high, long long& below,
                             long long& above) const {
    const int low_word = low >> 32, high_word = high >> 32;
    below = low, above = high;
    const auto consider = [&](int gene) {
      const long long candidate = key(gene);
      if (candidate < pivot) below = Max()(below, candidate);
      else above = Min()(above, candidate);
    };
    for (int quad = threadIdx.x; quad < n_quads; quad += blockDim.x) {
      const int4 cached = quads[quad];
      const int words[4] = {cached.x, cached.y, cached.z, cached.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (low_word <= words[i] && words[i] <= high_word)
          consider(first_gene(quad) + i * blockDim.x);
    }
    for (int gene = first_uncached_gene(); gene < width; gene += blockDim.x) consider(gene);
    below = block_reduce(below, Max());
    above = block_reduce(above, Min());
  }
};

// Twice the exact median. Counting passes close in from the guess on a pivot that has half of the
// keys below it, or on a single key that many genes share. Every thread takes the same branches.
__device__ long long doubled_median(const Pool& pool, long long pivot, long long spacing,
                                    long long widest_spacing) {
  constexpr long long HIGH_WORD = ~0xffffffffLL, NO_LIMIT = 0x7000000000000000LL;
  constexpr int INTERPOLATED_PASSES = 10;
  const int half = pool.width / 2;
  long long low = 0, high = NO_LIMIT;
  int below_low = 0, below_high = pool.width;
  for (int pass = 0; high - low > 1; ++pass) {
    // Prefer a pivot that the cached words can decide. Low + 1 tests for a median of zero.
    pivot = Min()(Max()(pivot, low + 1), high - 1);
    if ((pivot & HIGH_WORD) > low) pivot &= HIGH_WORD;
    else if (pivot > 1 && (low | ~HIGH_WORD) + 1 < high) pivot = (low | ~HIGH_WORD) + 1;

    const int count = pool.count_below(pivot);
    if (count == half) {
      long long below, above;
      pool.neighbours(pivot, low, high, below, above);
      return above + (pool.width % 2 ? above : below);
    }
    if (count < half) low = pivot, below_low = count;
    else high = pivot, below_high = count;

    if (low == 0 && pass >= 3) {
      pivot = 1;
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
    pool_medians(const long long* __restrict__ prefix, Layout layout,
                 const long long* __restrict__ sizes, int n_sizes, int run, int most_quads,
                 long long n_rows, double* __restrict__ medians) {
  extern __shared__ int4 quads[];
  const Arc arc = arc_of_block(layout.arcs);
  const int size_index = blockIdx.x % n_sizes, width = arc.width;
  const long long size = sizes[size_index], first = (long long)(blockIdx.x / n_sizes) * run;
  if (size > arc.ring_length) return;
  const int n_quads = min((int)(((width - 1) / (4 * blockDim.x) + 1) * blockDim.x), most_quads);
  prefix += layout.offsets[blockIdx.y];
  const double half_tick = 0.5 / layout.ticks[blockIdx.y];
  long long guess = size * (long long)layout.ticks[blockIdx.y];
  // The keys between two neighbouring ranks, were the ratios spread over a factor of two.
  const long long spacing = guess / 3 * 2 / width + 1, widest_spacing = (1LL << 61) / width;
  for (long long start = first; start < Min()(first + run, arc.n_starts); ++start) {
    const long long* before = prefix + start * width;
    const Pool pool{before, before + size * width, width, quads, n_quads};
    pool.cache_keys();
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

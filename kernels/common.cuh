// Shared by all kernels. Blocks are one-dimensional and made of whole warps.
//
// Offsets into entries and matrices are always 64-bit.
// No kernel adds floats atomically, so every run gives the same bits.

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// An input array in a structure, where `__restrict__` would not bring the read-only cache.
template <class T> struct ReadOnly {
  const T* first;
#ifdef __CUDACC_RTC__
  __device__ T operator[](long long index) const { return __ldg(first + index); }
#else  // a host compiler that stands in for the GPU
  __device__ T operator[](long long index) const { return first[index]; }
#endif
};

// Row r is the entries from starts[r] up to ends[r], and holds no gene twice.
template <class Value> struct Rows {
  ReadOnly<Value> values;
  ReadOnly<int> genes;
  ReadOnly<long long> starts, ends;
  long long n_rows;
  int n_genes;
};

__device__ inline int lane() { return threadIdx.x % WARP; }

// A thread's share of a row, for a range-based loop. It reads the row's end once: the compiler
// neither moves a ReadOnly load out of a loop, nor unrolls a loop that one bounds.
struct Entries {
  long long entry, stop;
  unsigned step;
  __device__ Entries begin() const { return *this; }
  __device__ long long end() const { return stop; }
  __device__ bool operator!=(long long end) const { return entry < end; }
  __device__ long long operator*() const { return entry; }
  __device__ void operator++() { entry += step; }
};

template <class Value> __device__ Entries warp_entries(Rows<Value> rows, long long row) {
  return {rows.starts[row] + lane(), rows.ends[row], WARP};
}

template <class Value> __device__ Entries block_entries(Rows<Value> rows, long long row) {
  return {rows.starts[row] + threadIdx.x, rows.ends[row], blockDim.x};
}

// The row of a kernel that gives each warp one.
__device__ inline long long warp_row() {
  return (long long)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
}

// For kernels that give each block a segment of rows; see gpunorm/matrix/row_ops.py.
constexpr int MOST_SEGMENT_THREADS = 512;

struct Sum {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Min {
  template <class T> __device__ T operator()(T a, T b) const { return b < a ? b : a; }
};
struct Max {
  template <class T> __device__ T operator()(T a, T b) const { return a < b ? b : a; }
};
struct Or {
  template <class T> __device__ T operator()(T a, T b) const { return a | b; }
};

// Every lane gets the result.
template <class T, class Operation> __device__ T warp_reduce(T value, Operation combine) {
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

#if __CUDA_ARCH__ >= 800
__device__ inline int warp_reduce(int value, Sum) { return __reduce_add_sync(ALL_LANES, value); }
#endif

// Every thread of the block must call this, and gets the result.
template <class T, class Operation> __device__ T block_reduce(T value, Operation combine) {
  __shared__ T of_warp[WARP];
  value = warp_reduce(value, combine);
  if (blockDim.x == WARP) return value;
  if (lane() == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < (int)blockDim.x / WARP; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // the next call overwrites of_warp
  return value;
}

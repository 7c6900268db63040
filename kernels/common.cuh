// Shared by all kernels. Blocks are one-dimensional and made of whole warps.
//
// Sparse rows arrive as (values, genes, starts, ends): row r is the entries from starts[r] up to
// ends[r], and holds no gene twice. Offsets into entries and matrices are always 64-bit.
// No kernel adds floats atomically, so every run gives the same bits.

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ inline int lane() { return threadIdx.x % WARP; }

// The row of a kernel that gives each warp one.
__device__ inline long long warp_row() {
  return (long long)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
}

// For kernels that give each block a segment of rows; see gpunorm/matrix/segments.py.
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

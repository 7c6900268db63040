// sctransform's passes over the counts. gpunorm/models/sctransform/residuals.py has the formulas,
// and _cpu.py beside it describes the structures.
#include "common.cuh"

constexpr double DETECTED = 0.01;
constexpr int SMOOTH = 1, FLOORED = 2;

struct Parameters {
  ReadOnly<double> rates, dispersions, floors, clips;
};

struct Layout {
  ReadOnly<int> columns;
  ReadOnly<double> centres;
  ReadOnly<int> forms;
};

template <class Real> __device__ Real within(Real value, Real limit) {
  return Max()(Min()(value, limit), -limit);
}

// One over the standard deviation of a count.
__device__ double scale_of(double mean, double dispersion, double least) {
  return 1 / sqrt(fmax(mean + dispersion * mean * mean, least));
}

// sums[segment, gene] += its counts, their squares, log(1 + count), and the numbers of detections
// and of ones, each times the row's weight. A block takes a segment, a row at a time.
template <class Value>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    survey_sums(Rows<Value> rows, const double* __restrict__ weights,
                const long long* __restrict__ offsets, double* sums) {
  double* segment_sums = sums + 5LL * blockIdx.x * rows.n_genes;
  for (long long row = offsets[blockIdx.x]; row < offsets[blockIdx.x + 1]; ++row) {
    const double weight = weights[row];
    for (const long long entry : block_entries(rows, row)) {
      const double count = rows.values[entry];
      double* own = segment_sums + 5LL * rows.genes[entry];
      own[0] += weight * count;
      own[1] += weight * count * count;
      own[2] += weight * log1p(fabs(count));  // features that are not genes may be negative
      own[3] += weight * (count >= DETECTED);
      own[4] += weight * (count == 1);
    }
    __syncthreads();  // the next row may hold the same genes
  }
}

// sums[segment, gene] += what its non-zeros add to the three sums of zero_sums. `cells` has each
// row's size and sample. A block takes a segment, a row at a time.
template <class Value>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    residual_sums(Rows<Value> rows, const double* __restrict__ cells,
                  const long long* __restrict__ offsets, Parameters model, double tight,
                  double* sums) {
  double* segment_sums = sums + 3LL * blockIdx.x * rows.n_genes;
  for (long long row = offsets[blockIdx.x]; row < offsets[blockIdx.x + 1]; ++row) {
    const long long sample = (long long)cells[2 * row + 1], first = sample * rows.n_genes;
    const double size = cells[2 * row], least = model.floors[sample], clip = model.clips[sample];
    for (const long long entry : block_entries(rows, row)) {
      const int gene = rows.genes[entry];
      const double mean = size * model.rates[first + gene];
      const double scale = scale_of(mean, model.dispersions[first + gene], least);
      const double found = (rows.values[entry] - mean) * scale, zero = -mean * scale;
      const double wide = within(found, clip), wide_zero = within(zero, clip);
      double* own = segment_sums + 3LL * gene;
      own[0] += wide - wide_zero;
      own[1] += wide * wide - wide_zero * wide_zero;
      own[2] += within(found, tight) - within(zero, tight);
    }
    __syncthreads();  // the next row may hold the same genes
  }
}

// For a model of one sample, out[gene] = the weighted sums over the sizes of a zero count's clipped
// residual, of its square, and of the residual clipped to `tight`. A thread takes a gene.
__global__ void zero_sums(const double* __restrict__ sizes, const double* __restrict__ weights,
                          int n_sizes, Parameters model, double tight, int n_genes,
                          double* __restrict__ out) {
  const long long gene = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (gene >= n_genes) return;
  const double rate = model.rates[gene], dispersion = model.dispersions[gene];
  const double least = model.floors[0], clip = model.clips[0];
  double total = 0, squares = 0, tight_total = 0;
  for (int node = 0; node < n_sizes; ++node) {
    const double mean = sizes[node] * rate, zero = -mean * scale_of(mean, dispersion, least);
    const double wide = within(zero, clip);
    total += weights[node] * wide;
    squares += weights[node] * wide * wide;
    tight_total += weights[node] * within(zero, tight);
  }
  out[3 * gene] = total;
  out[3 * gene + 1] = squares;
  out[3 * gene + 2] = tight_total;
}

// out[row, column] = the clipped residual, less the column's centre and the form of a zero count's
// residual that the row's group names; 0 for an empty cell. A block takes a row.
template <class Value, class Real>
__global__ void __launch_bounds__(256, 4)
    pearson_rows(Rows<Value> rows, const double* __restrict__ sizes,
                 const int* __restrict__ samples, const int* __restrict__ groups, Parameters model,
                 Layout layout, int width, Real* __restrict__ out) {
  const long long row = blockIdx.x, sample = samples[row], first = sample * width;
  const long long first_form = (long long)groups[row] * width;
  const double size = sizes[row], least = model.floors[sample], clip = model.clips[sample];
  const Real slope = Real(-1 / sqrt(least));
  // Nothing cancels in a zero's residual, so the result's own precision will do for it.
  const auto of_zero = [&](int column, Real& subtracted) {
    const Real mean = Real(size * model.rates[first + column]), floored = mean * slope;
    const Real smooth = -sqrt(mean / (1 + mean * Real(model.dispersions[first + column])));
    const int form = layout.forms[first_form + column];
    subtracted = form == SMOOTH ? smooth : form == FLOORED ? floored : Real(0);
    subtracted += size > 0 ? Real(layout.centres[first + column]) : Real(0);
    return within(Max()(smooth, floored), Real(clip));
  };
  out += row * width;
  Real subtracted;
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    const Real zero = of_zero(column, subtracted);
    out[column] = zero - subtracted;
  }
  __syncthreads();
  for (const long long entry : block_entries(rows, row)) {
    const int column = layout.columns[rows.genes[entry]];
    if (column < 0) continue;
    const double mean = size * model.rates[first + column];
    if (!(mean > 0)) continue;
    const double scale = scale_of(mean, model.dispersions[first + column], least);
    of_zero(column, subtracted);
    out[column] = within((rows.values[entry] - mean) * scale, clip) - subtracted;
  }
}

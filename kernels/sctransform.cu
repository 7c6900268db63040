// sctransform's passes over the counts. gpunorm/embeddings/sctransform/residuals.py has the formulas,
// and _cpu.py beside it describes the structures.
#include "segments.cuh"

constexpr double DETECTED = 0.01;
constexpr int SMOOTH = 1, FLOORED = 2;
constexpr int TABLE_LENGTH = 1024;
// In float32 a residual errs by about 1e-7 standard deviations of its count, so the few entries
// with a larger mean are left to float64.
constexpr float LARGEST_NARROW_MEAN = 64;

struct Parameters {
  ReadOnly<double> rates, dispersions, floors, clips;
};

// The same in the precision of the usual entries.
template <class Real> struct Narrow {
  ReadOnly<Real> rates, dispersions, floors, clips;
};

template <class Real> struct Layout {
  ReadOnly<int> columns;
  ReadOnly<Real> centres;
  ReadOnly<int> forms;
};

template <class Real> __device__ Real within(Real value, Real limit) {
  return Max()(Min()(value, limit), -limit);
}

// One over the standard deviation of a count.
template <class Real> __device__ Real scale_of(Real mean, Real dispersion, Real least) {
  return 1 / sqrt(fmax(mean + dispersion * mean * mean, least));
}

// Features that are not genes may be negative.
RARE double log_of_any(double count) { return log1p(fabs(count)); }

// sums[segment, gene] += its counts, their squares, log(1 + count), and the numbers of detections
// and of ones, each times the row's weight.
template <class Value>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    survey_sums(Rows<Value> rows, const double* __restrict__ weights,
                const long long* __restrict__ offsets, double* sums) {
  __shared__ double logs[TABLE_LENGTH];
  for (int count = threadIdx.x; count < TABLE_LENGTH; count += blockDim.x)
    logs[count] = log_of_any(count);
  __syncthreads();
  add_by_gene<5>(rows, offsets, sums, [&](long long row) {
    return [weight = weights[row]](Value value, int, double* own) {
      const double count = value;
      const int place = place_in_table(value, TABLE_LENGTH);
      add_powers(count, weight, own);
      own[2] += weight * (place < 0 ? log_of_any(count) : logs[place]);
      if (count >= DETECTED) own[3] += weight;
      if (place == 1) own[4] += weight;
    };
  });
}

// Adds what a count changes in the three sums of zero_sums.
template <class Real>
__device__ void add_changes(Real count, Real mean, Real dispersion, Real least, Real clip,
                            Real tight, double* sums) {
  const Real scale = scale_of(mean, dispersion, least);
  const Real found = (count - mean) * scale, zero = -mean * scale;
  const Real wide = within(found, clip), wide_zero = within(zero, clip);
  sums[0] += wide - wide_zero;
  sums[1] += wide * wide - wide_zero * wide_zero;
  sums[2] += within(found, tight) - within(zero, tight);
}

template <class Value>
RARE void add_exact_changes(Value count, double size, double rate, double dispersion, double least,
                            double clip, double tight, double* sums) {
  add_changes<double>(count, size * rate, dispersion, least, clip, tight, sums);
}

// sums[segment, gene] += the changes of its non-zeros. `cells` has each row's size and sample.
template <class Value, class Real>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    residual_sums(Rows<Value> rows, const double* __restrict__ cells,
                  const long long* __restrict__ offsets, Parameters model, Narrow<Real> narrow,
                  double tight, double* sums) {
  const Real narrow_tight = tight;
  add_by_gene<3>(rows, offsets, sums, [&](long long row) {
    const long long sample = (long long)cells[2 * row + 1], first = sample * rows.n_genes;
    const Real size = cells[2 * row], least = narrow.floors[sample], clip = narrow.clips[sample];
    return [=](Value count, int gene, double* own) {
      const long long at = first + gene;
      const Real mean = size * narrow.rates[at];
      if (mean < LARGEST_NARROW_MEAN)
        add_changes<Real>(count, mean, narrow.dispersions[at], least, clip, narrow_tight, own);
      else
        add_exact_changes(count, cells[2 * row], model.rates[at], model.dispersions[at],
                          model.floors[sample], model.clips[sample], tight, own);
    };
  });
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

template <class Value, class Real>
RARE Real exact_residual(Value count, double size, double rate, double dispersion, double least) {
  const double mean = size * rate;
  return (count - mean) * scale_of(mean, dispersion, least);
}

// out[row, column] = the clipped residual, less the column's centre and the form of a zero count's
// residual that the row's group names; 0 for an empty cell. A block takes a row.
template <class Value, class Real>
__global__ void __launch_bounds__(256, 4)
    pearson_rows(Rows<Value> rows, const double* __restrict__ sizes,
                 const int* __restrict__ samples, const int* __restrict__ groups, Parameters model,
                 Narrow<Real> narrow, Layout<Real> layout, int width, Real* __restrict__ out) {
  const long long row = blockIdx.x, sample = samples[row], first = sample * width;
  const long long first_form = (long long)groups[row] * width;
  const Real size = sizes[row], least = narrow.floors[sample], clip = narrow.clips[sample];
  const Real slope = -1 / sqrt(least);
  // Nothing cancels in a zero's residual, so the result's own precision will do for it.
  const auto of_zero = [&](int column, Real& subtracted) {
    const Real mean = size * narrow.rates[first + column], floored = mean * slope;
    const Real smooth = -sqrt(mean / (1 + mean * narrow.dispersions[first + column]));
    const int form = layout.forms[first_form + column];
    subtracted = form == SMOOTH ? smooth : form == FLOORED ? floored : Real(0);
    subtracted += size > 0 ? layout.centres[first + column] : Real(0);
    return within(Max()(smooth, floored), clip);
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
    const long long at = first + column;
    const Value count = rows.values[entry];
    const Real mean = size * narrow.rates[at];
    if (!(mean > 0)) continue;
    const Real residual =
        mean < LARGEST_NARROW_MEAN
            ? (Real(count) - mean) * scale_of(mean, narrow.dispersions[at], least)
            : exact_residual<Value, Real>(count, sizes[row], model.rates[at], model.dispersions[at],
                                          model.floors[sample]);
    of_zero(column, subtracted);
    out[column] = within(residual, clip) - subtracted;
  }
}

// Each gene's moments, and transforms with parameters for each gene.
#include "segments.cuh"

// sums[segment, gene] += the segment's values of that gene and their squares, each times its row's
// weight.
template <class Value>
__global__ void __launch_bounds__(MOST_SEGMENT_THREADS)
    power_sums(Rows<Value> rows, const double* __restrict__ weights,
               const long long* __restrict__ offsets, double* sums) {
  add_by_gene<2>(rows, offsets, sums, [&](long long row) {
    return [weight = weights[row]](double value, int, double* own) {
      add_powers(value, weight, own);
    };
  });
}

// out[entry] = min(value * scales[group, gene], limits[group, gene]). A warp takes a row.
template <class Value, class Real>
__global__ void capped_entries(Rows<Value> rows, const int* __restrict__ groups,
                               const Real* __restrict__ scales, const Real* __restrict__ limits,
                               Real* __restrict__ out) {
  const long long row = warp_row();
  if (row >= rows.n_rows) return;
  const long long first = (long long)groups[row] * rows.n_genes;
  for (const long long entry : warp_entries(rows, row)) {
    const long long at = first + rows.genes[entry];
    const Real scaled = Real(rows.values[entry]) * scales[at];
    out[entry] = scaled > limits[at] ? limits[at] : scaled;
  }
}

// gpunorm/stats/regression.py describes the fields.
template <class Real> struct AffineTerms {
  ReadOnly<Real> coefficients, scales, limits;
  int n_whole;
};

// Overwrites a tile with (value + shift) * scale, clipped. From column n_whole on, shift * scale is
// taken off again. A block takes a row.
template <class Real>
__global__ void __launch_bounds__(256)
    affine_rows(const Real* __restrict__ terms, const int* __restrict__ groups,
                AffineTerms<Real> model, int n_terms, int width, Real* __restrict__ tile) {
  const long long row = blockIdx.x, group = groups[row];
  const Real limit = model.limits[group];
  tile += row * width;
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    Real shift = 0;
    for (int term = 0; term < n_terms; ++term)
      shift += terms[row * n_terms + term] *
               model.coefficients[(group * n_terms + term) * width + column];
    const Real scale = model.scales[group * width + column], value = tile[column];
    const Real whole = (value + shift) * scale;
    const Real clipped = whole > limit ? limit : whole < -limit ? -limit : whole;
    const Real sparse = clipped == whole ? value * scale : clipped - shift * scale;
    tile[column] = column < model.n_whole ? clipped : sparse;
  }
}

// The sums of log(1 + cell scale * gene scale) in BASiCS's likelihood. Counts are genes x cells.
#include "common.cuh"

struct Genes {
  ReadOnly<float> counts;
  ReadOnly<double> scales;
  int n_genes, n_cells;
};

// sums[0, gene] adds up the logarithms, and sums[1, gene] weights them by the counts.
// A warp takes a gene.
__global__ void gene_log_sums(Genes genes, const double* __restrict__ cell_scales, double* sums) {
  const long long gene = warp_row();
  if (gene >= genes.n_genes) return;
  const double gene_scale = genes.scales[gene];
  double plain = 0, weighted = 0;
  for (int cell = lane(); cell < genes.n_cells; cell += WARP) {
    const double term = log(1 + cell_scales[cell] * gene_scale);
    plain += term;
    weighted += genes.counts[gene * genes.n_cells + cell] * term;
  }
  plain = warp_reduce(plain, Sum());
  weighted = warp_reduce(weighted, Sum());
  if (lane() == 0) sums[gene] = plain, sums[genes.n_genes + gene] = weighted;
}

// changes[segment, cell] adds up (count + shape) * (the logarithm after - the one before).
// A thread takes a cell, and every gridDim.y-th gene.
__global__ void cell_log_changes(Genes genes, const double* __restrict__ before,
                                 const double* __restrict__ after,
                                 const double* __restrict__ shapes, double* changes) {
  const long long cell = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (cell >= genes.n_cells) return;
  const double old_scale = before[cell], new_scale = after[cell];
  double change = 0;
  for (long long gene = blockIdx.y; gene < genes.n_genes; gene += gridDim.y) {
    const double gene_scale = genes.scales[gene];
    const double ratio = (1 + new_scale * gene_scale) / (1 + old_scale * gene_scale);
    change += (genes.counts[gene * genes.n_cells + cell] + shapes[gene]) * log(ratio);
  }
  changes[(long long)blockIdx.y * genes.n_cells + cell] = change;
}

// Simulates empty droplets. gpunorm/matrix/ambient/_cpu.py makes the same draws.
#include "common.cuh"
#include "random.cuh"

// So many factors neither overflow nor vanish, and share one logarithm.
constexpr int FACTORS_PER_LOG = 16;

// A Dirichlet-multinomial, with an alias table for drawing genes by their weights.
struct Urn {
  long long seed;
  double concentration;
  int n_genes;
  ReadOnly<double> weights;
  ReadOnly<long long> cutoffs;
  ReadOnly<int> aliases;
};

// The barcodes from offsets[i] to offsets[i + 1] have totals[i]. Both totals and scores rise.
struct Tested {
  int n_totals;
  ReadOnly<long long> totals, offsets;
  ReadOnly<double> scores;
};

// A thread takes a simulation, and a column of the zeroed scratch: a row for each gene's count,
// and then one for each molecule's gene.
__global__ void place_simulations(Urn urn, Tested tested, long long first, long long width,
                                  int* scratch, int* tallies) {
  const long long column = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= width) return;
  int *held = scratch + column, *molecules = held + urn.n_genes * width;
  const unsigned long long key = mixed(urn.seed + (first + column) * STEP);
  long long drawn = 0;
  double score = 0;
  for (int index = 0; index < tested.n_totals; ++index) {
    const long long total = tested.totals[index];
    while (drawn < total) {
      double above = 1, below = 1;
      for (int factor = 0; factor < FACTORS_PER_LOG && drawn < total; ++factor, ++drawn) {
        const unsigned long long bits = mixed(key + drawn * STEP);
        // Polya's urn: a molecule repeats an earlier one, or is drawn afresh.
        const double earlier = (unsigned)(bits >> 32) / 4294967296.0 * (urn.concentration + drawn);
        int gene;
        if (earlier < drawn) {
          gene = molecules[(long long)earlier * width];
        } else {
          const long long spot = (long long)(unsigned)bits * urn.n_genes;
          gene = spot >> 32;
          if ((unsigned)spot >= urn.cutoffs[gene]) gene = urn.aliases[gene];
        }
        const int before = held[gene * width]++;
        above *= urn.weights[gene] + before;
        below *= before + 1;
        molecules[drawn * width] = gene;
      }
      score += log(above / below);
    }
    const long long end = tested.offsets[index + 1];
    long long low = tested.offsets[index], high = end;
    while (low < high) {
      const long long middle = (low + high) / 2;
      if (tested.scores[middle] < score) low = middle + 1;
      else high = middle;
    }
    if (low < end) atomicAdd(tallies + low, 1);
  }
}

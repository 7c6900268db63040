// The simplex method of quantile regression by polynomials. gpunorm/methods/scnorm/_cpu.py has the
// layout. A warp makes one fit; its lanes share the runs, and all hold the same nodes.
#include "common.cuh"

constexpr int MOST_NODES = 7;
constexpr double NEVER = 1e300;

struct Points {
  ReadOnly<double> x, values;
  ReadOnly<long long> runs, ranks;
};

struct Sample : Points {
  int n_runs;
};

struct Search {
  ReadOnly<double> shifts, taus;
  long long n_samples;
  int n_taus, degree, n_degrees, most_exchanges;
  double flat;
  double *fits, *speeds;  // scratch, n_taus numbers a run
};

// Loops over nodes have a fixed length, so that these stay in registers.
struct Nodes {
  int count;
  int run[MOST_NODES];
  long long entry[MOST_NODES];
  double x[MOST_NODES];
};
#define FOR_NODES(k) _Pragma("unroll") for (int k = 0; k < MOST_NODES; ++k) if (k < nodes.count)

struct Point {
  int run;
  long long entry;
};

__device__ inline void place(Nodes& nodes, int node, const Sample& sample, Point point) {
  FOR_NODES(k) {
    nodes.run[k] = k == node ? point.run : nodes.run[k];
    nodes.entry[k] = k == node ? point.entry : nodes.entry[k];
    nodes.x[k] = k == node ? sample.x[point.run] : nodes.x[k];
  }
}

// The polynomial that vanishes at all nodes but one.
__device__ inline double vanishing(const Nodes& nodes, int node, double x) {
  double product = 1;
  FOR_NODES(k) product *= k == node ? 1 : x - nodes.x[k];
  return product;
}

// Starts from runs of distinct x, if there are enough.
__device__ inline bool spread_nodes(Nodes& nodes, const Sample& sample) {
  for (int node = 0; node < nodes.count; ++node) {
    int run = (2LL * node + 1) * sample.n_runs / (2 * nodes.count), tries = 0;
    for (; tries < sample.n_runs; ++tries, run = (run + 1) % sample.n_runs) {
      bool taken = false;
      FOR_NODES(k) taken |= k < node && nodes.x[k] == sample.x[run];
      if (!taken) break;
    }
    if (tries == sample.n_runs) return false;
    place(nodes, node, sample, {run, (sample.runs[run] + sample.runs[run + 1]) / 2});
  }
  return true;
}

// The first entry of a run that fails a test which all before it pass.
template <class Test> __device__ long long first_failing(const Sample& sample, int run, Test test) {
  long long low = sample.runs[run], high = sample.runs[run + 1];
  while (low < high) {
    const long long middle = (low + high) / 2;
    if (test(sample.values[middle])) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The loss's slope along an edge just after a time, and the nearest times at which points are met.
struct Probe {
  double slope, before, after;
  Point last;  // met at `before`, if it belongs to this lane
};

__device__ inline Probe probe(const Sample& sample, const double* fits, const double* speeds,
                              double tau, double time) {
  Probe own = {0, -NEVER, NEVER, {-1, 0}};
  for (int run = lane(); run < sample.n_runs; run += WARP) {
    const double fit = fits[run], speed = speeds[run];
    if (speed == 0) continue;
    const bool rises = speed > 0;
    const auto met_at = [=](double value) { return (value - fit) / speed; };
    const long long start = sample.runs[run], end = sample.runs[run + 1];
    const long long above =
        first_failing(sample, run, [=](double value) { return (met_at(value) <= time) == rises; });
    const auto ranks = sample.ranks;
    own.slope += speed * (ranks[above] - ranks[start] - tau * (ranks[end] - ranks[start]));
    const long long passed = above - rises, next = above - !rises;
    if (start <= next && next < end) own.after = fmin(own.after, met_at(sample.values[next]));
    if (start <= passed && passed < end && met_at(sample.values[passed]) > own.before) {
      own.before = met_at(sample.values[passed]);
      own.last = {run, passed};
    }
  }
  const double before = warp_reduce(own.before, Max());
  if (own.before != before) own.last.run = -1;
  return {warp_reduce(own.slope, Sum()), before, warp_reduce(own.after, Min()), own.last};
}

// The point at which the loss stops falling. Both ends of the bracket are times of points, so each
// probe rules out at least one.
__device__ inline Point descend(const Sample& sample, const double* fits, const double* speeds,
                                double tau, double flat) {
  double low = 0, high = NEVER, time = 0;
  Point stop = {-1, 0};
  while (true) {
    const Probe found = probe(sample, fits, speeds, tau, time);
    if (found.slope >= -flat || found.after == NEVER) {
      high = found.before;
      stop = found.last;
    } else {
      low = found.after;
    }
    if (!(low < high)) break;
    time = high == NEVER ? 8 * low : (low + high) / 2;
    if (time >= high) time = low;
  }
  const int run = warp_reduce(stop.run, Max());
  return {run, warp_reduce(stop.run == run ? stop.entry : 0, Max())};
}

// node_x and node_y are samples x degrees x taus x (n_degrees + 1), and are left alone where there
// is no fit.
__global__ void __launch_bounds__(128)
    choose_nodes(Points points, const long long* __restrict__ offsets, Search search,
                 double* node_x, double* node_y) {
  const long long index = warp_row() / search.n_taus;
  if (index >= search.n_samples) return;
  const int which = warp_row() % search.n_taus;
  const long long first = offsets[index];
  Sample sample = {points, int(offsets[index + 1] - first)};
  sample.x.first += first, sample.runs.first += first;
  const auto values = points.values;
  const auto ranks = points.ranks;
  const double tau = search.taus[which];
  double* fits = search.fits + first * search.n_taus + (long long)which * sample.n_runs;
  double* speeds = search.speeds + (fits - search.fits);
  Nodes nodes = {search.degree + 1};
  if (!spread_nodes(nodes, sample)) return;

  for (int exchange = 0; exchange < search.most_exchanges; ++exchange) {
    const double level = values[nodes.entry[0]];
    double scales[MOST_NODES], gradients[MOST_NODES] = {}, lengths[MOST_NODES] = {};
    FOR_NODES(node) scales[node] = 1 / vanishing(nodes, node, nodes.x[node]);
    for (int run = lane(); run < sample.n_runs; run += WARP) {
      double basis[MOST_NODES], fit = -search.shifts[run];
      FOR_NODES(node) {
        basis[node] = scales[node] * vanishing(nodes, node, sample.x[run]);
        fit += (values[nodes.entry[node]] - level + search.shifts[nodes.run[node]]) * basis[node];
      }
      fit += level;
      FOR_NODES(node) fit = nodes.run[node] == run ? values[nodes.entry[node]] : fit;
      fits[run] = fit;
      const long long above = first_failing(sample, run, [=](double value) { return value < fit; });
      const long long start = ranks[sample.runs[run]], size = ranks[sample.runs[run + 1]] - start;
      FOR_NODES(node) {
        gradients[node] += (ranks[above] - start - tau * size) * basis[node];
        lengths[node] += size * fabs(basis[node]);
      }
    }

    int leaving = -1;
    double steepest = -search.flat, scale = 0, length = 0;
    FOR_NODES(node) {
      const double gradient = warp_reduce(gradients[node], Sum());
      const double total = warp_reduce(lengths[node], Sum());
      const double upward = gradient + (ranks[nodes.entry[node] + 1] - ranks[nodes.entry[node]]);
      const double slope = fmin(upward, -gradient) / total;
      if (slope < steepest) {
        leaving = node;
        steepest = slope;
        scale = upward < -gradient ? scales[node] : -scales[node];
        length = total;
      }
    }
    if (leaving < 0) {
      const long long polynomial = index * search.n_degrees + search.degree - 1;
      const long long out = (polynomial * search.n_taus + which) * (search.n_degrees + 1);
      FOR_NODES(node) if (lane() == 0) {
        node_x[out + node] = nodes.x[node];
        node_y[out + node] = values[nodes.entry[node]];
      }
      return;
    }

    for (int run = lane(); run < sample.n_runs; run += WARP)
      speeds[run] = scale * vanishing(nodes, leaving, sample.x[run]);
    const Point entering = descend(sample, fits, speeds, tau, 0.5 * search.flat * length);
    if (entering.run < 0) return;
    place(nodes, leaving, sample, entering);
  }
}

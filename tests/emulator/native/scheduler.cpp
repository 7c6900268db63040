// Runs a grid: one block at a time, each warp as far ahead of the others as CUDA allows.
#include "launch.h"
#include "memory_checker.h"
#include "threads.h"

namespace emulator {

Thread* running;
Geometry geometry;
const void* const* kernel_arguments;
alignas(256) unsigned char dynamic_shared[MAX_SHARED_BYTES];

namespace {

Thread threads[MAX_THREADS];
Thread scheduler;
Fault fault;

void create_fibers(const Launch& launch) {
  for (int index = 0; index < launch.threads; ++index) {
    char* stack_top = launch.stacks + (index + 1) * launch.stack_bytes;
    // A function expects its return address on the stack.
    threads[index].context = {stack_top - sizeof(void*), nullptr, (void*)thread_main};
    threads[index].index = index;
  }
  // Each lane jumps straight to the next, so the scheduler runs once a warp and not once a lane.
  for (Thread* warp = threads; warp < threads + launch.threads; warp += WARP_SIZE) {
    Thread* next = &scheduler;
    for (int turn = WARP_SIZE - 1; turn >= 0; --turn) {
      Thread* lane = warp + launch.lane_order[turn];
      lane->next = next;
      next = lane;
    }
  }
}

const char* describe_divergence(Wait one, Wait other) {
  if (one < Wait::block_barrier || other < Wait::block_barrier) return "divergent warp collective";
  return "divergent __syncthreads";
}

// Whether every `step`th of `count` threads has stopped where the first has.
inline bool converged(const Thread* first, int count, int step) {
  for (const Thread* other = first + step; other < first + count; other += step) {
    if (__builtin_memcmp(&other->site, &first->site, sizeof(Site)) == 0) continue;
    const Thread* waiting = first->site.wait < other->site.wait ? first : other;
    const char* what = describe_divergence(first->site.wait, other->site.wait);
    fault = {what, geometry.block_index, waiting->index, waiting->site.line, 0};
    return false;
  }
  return true;
}

// Runs a warp to its next block barrier or its exit. False after a fault.
bool run_warp(const Launch& launch, int warp) {
  Thread* lanes = threads + warp * WARP_SIZE;
  for (;;) {
    running = lanes + launch.lane_order[0];
    switch_context(&scheduler.context, &running->context);
    if (fault.what || !converged(lanes, WARP_SIZE, 1)) return false;
    if (lanes->site.wait >= Wait::block_barrier) return true;
    if (lanes->site.wait == Wait::warp_collective) {
      lanes->combine(lanes, WARP_SIZE);
    } else if constexpr (CHECKED) {
      checker::pass_warp_barrier(warp);
    }
  }
}

bool run_block(const Launch& launch) {
  if constexpr (CHECKED) checker::start_block();
  for (;;) {
    for (int turn = 0; turn < launch.threads / WARP_SIZE; ++turn) {
      if (!run_warp(launch, launch.warp_order[turn])) return false;
    }
    if (!converged(threads, launch.threads, WARP_SIZE)) return false;
    if (threads->site.wait == Wait::exit) return true;
    if (threads->combine) threads->combine(threads, launch.threads);
    if constexpr (CHECKED) checker::pass_block_barrier();
  }
}

}  // namespace

void fail(const char* what, const void* instruction) {
  long offset = instruction ? static_cast<const char*>(instruction) - __ehdr_start : 0;
  fault = {what, geometry.block_index, running->index, 0, offset};
  switch_context(&running->context, &scheduler.context);
  __builtin_unreachable();
}

// Returns the first fault, or null.
extern "C" const Fault* run_grid(const Launch& launch) {
  const dim3 grid = launch.grid;
  fault = {};
  geometry = {{}, {unsigned(launch.threads), 1, 1}, grid};
  kernel_arguments = launch.arguments;
  create_fibers(launch);
  if constexpr (CHECKED) checker::start_launch(launch);
  for (long turn = 0; turn < long(grid.x) * grid.y * grid.z; ++turn) {
    long block = launch.block_order[turn];
    long row = block / grid.x;
    geometry.block_index = {unsigned(block % grid.x), unsigned(row % grid.y),
                            unsigned(row / grid.y)};
    if (!run_block(launch)) break;
  }
  if constexpr (CHECKED) checker::finish_launch();
  return fault.what ? &fault : nullptr;
}

}  // namespace emulator

// CUDA threads as fibers: what a compiled kernel and the scheduler share.
//
// No header here includes a standard one, which would triple the time to compile a kernel.
#pragma once

#pragma GCC visibility push(hidden)

struct dim3 {
  unsigned x, y, z;
};

namespace emulator {

constexpr int WARP_SIZE = 32;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_SHARED_BYTES = 48 << 10;

struct Context {
  void* stack_pointer;
  void* frame_pointer;
  void* resume_at;
};

// Declaring every register clobbered lets the compiler save only the live ones, and jumping
// instead of returning keeps the processor's return predictions right.
[[gnu::always_inline, gnu::no_sanitize_thread]] inline void switch_context(Context* from,
                                                                           Context* to) {
  asm volatile(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rsp, 0(%0)\n"
      "mov %%rbp, 8(%0)\n"
      "mov %%rax, 16(%0)\n"
      "mov 0(%1), %%rsp\n"
      "mov 8(%1), %%rbp\n"
      "jmp *16(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

enum class Wait : int { warp_collective, warp_barrier, block_barrier, exit };

// Where a thread has stopped.
struct Site {
  Wait wait;
  int line;
};

struct Thread;
// Replaces the operand of each thread of a warp or block by its result.
using Combine = void (*)(Thread* threads, int count);

struct alignas(64) Thread {
  Context context;
  Thread* next;  // the lane that runs after this one; after the last, the scheduler
  Site site;
  Combine combine;
  unsigned long long value;
  int source_lane;
  int index;
};

struct Geometry {
  dim3 block_index, block_size, grid_size;
};

extern Thread* running;
extern Geometry geometry;
extern const void* const* kernel_arguments;  // where each one lies
extern unsigned char dynamic_shared[MAX_SHARED_BYTES];

// Abandons the launch. `instruction` is the address in the kernel to blame, if there is one.
[[noreturn]] void fail(const char* what, const void* instruction = nullptr);

// Defined beside the kernel: what every fiber runs.
[[noreturn]] void thread_main();

[[gnu::no_sanitize_thread]] inline void stop_at(Site site, Combine combine = nullptr) {
  Thread* self = running;
  self->site = site;
  self->combine = combine;
  running = self->next;
  switch_context(&self->context, &self->next->context);
}

// Hands in an operand, waits for the other threads, and returns this thread's result.
template <class T>
[[gnu::no_sanitize_thread]] inline T exchange(Site site, Combine combine, T value,
                                              int source_lane = 0) {
  static_assert(sizeof(T) <= sizeof(Thread::value));
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  running->value = bits;
  running->source_lane = source_lane;
  stop_at(site, combine);
  bits = running->value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

[[gnu::no_sanitize_thread]] inline unsigned thread_index() { return running->index; }
[[gnu::no_sanitize_thread]] inline dim3 block_index() { return geometry.block_index; }
[[gnu::no_sanitize_thread]] inline dim3 block_size() { return geometry.block_size; }
[[gnu::no_sanitize_thread]] inline dim3 grid_size() { return geometry.grid_size; }

}  // namespace emulator

#pragma GCC visibility pop

// What Python hands to the scheduler and gets back. Mirrored in structures.py.
#pragma once

#include "threads.h"

namespace emulator {

// An array argument.
struct Buffer {
  const char* begin;
  long bytes;
  long item_size;
  long first_cell;  // where its history starts; overlapping buffers share their cells
  bool is_writable;
  bool may_change;  // it is writable, or overlaps a buffer that is
};

struct Launch {
  dim3 grid;
  int threads;
  int shared_bytes;
  const void* const* arguments;
  const long* block_order;
  const long* warp_order;
  const long* lane_order;
  char* stacks;
  long stack_bytes;  // for each thread
  // For the memory checker only:
  const Buffer* buffers;
  int buffer_count;
  long cell_count;
};

struct Fault {
  const char* what;
  dim3 block;
  int thread;
  int line;          // in the source, or 0
  long instruction;  // as an offset into the library, or 0
};

}  // namespace emulator

// Where the linker has put this library: its code and constants lie between the two.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], __bss_start[];

// Connects one kernel to the scheduler, and tells Python the types of its parameters.
#pragma once

#include "threads.h"

namespace emulator {

// A scalar or a pointer: a parameter, or a field of one. Mirrored by `Parameter` in structures.py.
struct Parameter {
  char kind;  // as in NumPy; 0 ends the list
  char size;
  bool is_pointer;
  bool is_writable;
  char position;
  bool is_field;
};

template <class T>
constexpr Parameter describe(T*) {
  char kind = __is_same(T, bool) ? 'b' : T(0.5) != 0 ? 'f' : T(-1) < 0 ? 'i' : 'u';
  return {kind, sizeof(T), false, false};
}

template <class T>
constexpr Parameter describe(T**) {
  return {describe((T*)nullptr).kind, sizeof(T), true, true};
}

template <class T>
constexpr Parameter describe(const T**) {
  return {describe((T*)nullptr).kind, sizeof(T), true, false};
}

struct Listing {
  Parameter parameters[64];
  int count;
  char position;
};

template <class T>
constexpr void list(Listing& listing, bool is_field);

// Initializing a structure from these lists its fields, as the compiler sees them.
struct AnyField {
  Listing& listing;

  template <class T>
  constexpr operator T() const {
    list<T>(listing, true);
    return {};
  }
};

// The first overload is preferred, for as long as the structure has room for another field.
template <class T, class... Fields>
constexpr auto list_fields(Listing& listing, int, Fields... fields)
    -> decltype(void(T{fields..., AnyField{listing}})) {
  list_fields<T>(listing, 0, fields..., AnyField{listing});
}

template <class T, class... Fields>
constexpr void list_fields(Listing&, long, Fields... fields) {
  void(T{fields...});
}

template <class T>
constexpr void list(Listing& listing, bool is_field) {
  if constexpr (__is_class(T)) {
    list_fields<T>(listing, 0);
  } else {
    Parameter& parameter = listing.parameters[listing.count++] = describe((T*)nullptr);
    parameter.position = listing.position;
    parameter.is_field = is_field;
  }
}

template <class... Types>
const Parameter* parameters_of(void (*)(Types...)) {
  static constexpr Listing listed = [] {
    Listing listing = {};
    ((list<Types>(listing, false), ++listing.position), ...);
    return listing;
  }();
  return listed.parameters;
}

template <class T>
[[gnu::no_sanitize_thread]] inline T argument(int position) {
  return *static_cast<const T*>(kernel_arguments[position]);
}

template <int... positions>
struct Positions {};

template <auto kernel, class... Types, int... positions>
inline void call_with(void (*)(Types...), Positions<positions...>) {
  kernel(argument<Types>(positions)...);
}

// A fiber plays its thread in one block after another.
template <auto kernel, class... Types>
[[noreturn]] inline void run_forever(void (*)(Types...)) {
  for (;;) {
    call_with<kernel>(kernel, Positions<__integer_pack(int(sizeof...(Types)))...>{});
    stop_at({Wait::exit, 0});
  }
}

}  // namespace emulator

// The fast build inlines everything: a return after a switch of fibers is mispredicted.
#if CHECKED
#define EMULATOR_INLINING
#else
#define EMULATOR_INLINING gnu::flatten
#endif

#define EMULATE_KERNEL(...)                                                               \
  [[gnu::externally_visible, EMULATOR_INLINING]] void emulator::thread_main() {           \
    run_forever<__VA_ARGS__>(__VA_ARGS__);                                                \
  }                                                                                       \
  extern "C" [[gnu::externally_visible]] const emulator::Parameter* kernel_parameters() { \
    return emulator::parameters_of(__VA_ARGS__);                                          \
  }

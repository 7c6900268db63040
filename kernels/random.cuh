// Counter-based random numbers, the same as those of gpunorm/matrix/_cpu.py.

constexpr unsigned long long STEP = 0x9E3779B97F4A7C15ull;

// A step of SplitMix64.
__device__ inline unsigned long long mixed(unsigned long long bits) {
  bits += STEP;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}

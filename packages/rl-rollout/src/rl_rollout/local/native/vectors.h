// Vectors of floats as wide as the processor's own, and the model's numbers in memory.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// The compiler would take a wider vector apart in memory, which is many times slower.
#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Integers = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using Number = std::conditional_t<BFLOAT16, uint16_t, float>;

// A bfloat16 is the upper half of a float.
inline Floats load(const uint16_t* from) {
#ifdef __AVX512F__
    return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16);
#else
    Halves halves;
    std::memcpy(&halves, from, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

inline Floats load(const float* from) {
    Floats floats;
    std::memcpy(&floats, from, sizeof floats);
    return floats;
}

// Rounds to the nearest, and a tie to the even one.
inline void store(uint16_t* to, Floats x) {
    Bits rounded = ((Bits)x + 0x7FFF + ((Bits)x >> 16 & 1)) >> 16;
    Halves halves = __builtin_convertvector(x == x ? rounded : Bits{} + 0x7FC0, Halves);
    std::memcpy(to, &halves, sizeof halves);
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

inline float sum(Floats x) {
    float total = 0;
    for (int at = 0; at < LANES; at++) total += x[at];
    return total;
}

// For x <= 0, to a float's precision: a power of 2, times Taylor's series for what is left.
inline Floats exponential(Floats x) {
    x = x < -60.f ? Floats{} - 60.f : x;
    Integers power = __builtin_convertvector(x * float(M_LOG2E) - 0.5f, Integers);
    Floats rest = x - __builtin_convertvector(power, Floats) * float(M_LN2), series = Floats{} + 1.f;
    for (int term = 7; term > 0; term--) series = series * (rest * (1.f / term)) + 1.f;
    return series * (Floats)((power + 127) << 23);
}

// Asks for these numbers to be brought into the second-level cache.
inline void prefetch(const Number* from, int64_t count) {
    for (int64_t at = 0; at < count; at += 64 / sizeof(Number)) __builtin_prefetch(from + at, 0, 2);
}

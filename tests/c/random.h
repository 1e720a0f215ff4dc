// Seeded random numbers that are the same on every CPU.

#pragma once

#include <stdint.h>

static uint64_t state = 1;

static int below(int limit) {
    state = state*6364136223846793005u + 1442695040888963407u;
    return (int) ((state >> 33) % (uint64_t) limit);
}

// A step's rows, grouped by expert. `experts.cu` makes the groups, and `matrix.cu` multiplies them.
//
// Each row chooses `active` experts, and its choices are numbered from `row * active` on, with the best first. What
// the experts compute is stored by those numbers, so it does not matter in which group or place a choice lands.
#pragma once
#include "common.cuh"

// Choices of one expert that one tile takes. They are a range of the list of all choices, sorted by expert.
struct alignas(16) ExpertGroup {
    u32 expert;
    u32 first;
    // It is 0 in a group that only pads the list to the size of a launch.
    u32 len;
    u32 unused;
};

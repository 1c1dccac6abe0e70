// What an indexer selects from. See selection.py.
//
// Definitions: the candidates are groups of GROUP_SIZE tokens. A token keeps the best KEPT of them, and all the tokens
// after the last, which are at most LONGEST_TAIL.
#pragma once
#include "csrc/common.cuh"

constexpr int WIDTH = KEPT * GROUP_SIZE + LONGEST_TAIL;  // of a token's list

DEVICE int candidates_of(int position) { return max(0, position + GROUP_SIZE - LONGEST_TAIL) / GROUP_SIZE; }

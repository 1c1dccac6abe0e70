// What an indexer selects from. See select_keys.py.
//
// Definitions: the candidates are groups of GROUP_SIZE tokens, and a token keeps the best KEPT of those that are
// complete. A group's key is in the cache at its last token.
#pragma once
#include "csrc/common.cuh"

DEVICE int candidates_of(int position) { return (position + 1) / GROUP_SIZE; }

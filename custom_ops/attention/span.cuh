// A row of cached_attention's `decodes` or `prefills`.
#pragma once

struct Span {
  int slot, row, count, length;
};

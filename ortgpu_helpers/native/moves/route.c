// Picks the kernel for a box that fits the cache.
#include "parts.h"

// Axes that are neighbours on one side, which a table of offsets on the other turns into one.
struct Chain {
  int64_t count, step;
  size_t rank;
  struct Axis axes[RANK];
};

static struct Axis take(struct Route* route, size_t index) {
  const struct Axis axis = route->outer[index];
  for (route->rank--; index < route->rank; index++) route->outer[index] = route->outer[index + 1];
  return axis;
}

static bool extend(struct Chain* chain, struct Route* route, bool in_source) {
  for (size_t i = 0; i < route->rank; i++)
    if ((in_source ? route->outer[i].src : route->outer[i].dst) == chain->count * chain->step) {
      chain->count *= route->outer[i].extent;
      chain->axes[chain->rank++] = take(route, i);
      return true;
    }
  return false;
}

static void shorten(struct Chain* chain, struct Route* route, size_t rank) {
  while (chain->rank > rank) {
    route->outer[route->rank++] = chain->axes[--chain->rank];
    chain->count /= chain->axes[chain->rank].extent;
  }
}

// Whether the chain starts with enough items `step` apart on its other side. It is cut to those.
static bool follows(struct Chain* chain, struct Route* route, bool in_source, int64_t step, int64_t enough) {
  size_t rank = 0;
  int64_t count = 1;
  for (; rank < chain->rank && (in_source ? chain->axes[rank].src : chain->axes[rank].dst) == count * step; rank++)
    count *= chain->axes[rank].extent;
  if (count >= enough) shorten(chain, route, rank);
  return count >= enough;
}

static int64_t* tabulate(int64_t* table, const struct Chain* chain, bool in_source) {
  int64_t count = 1;
  table[0] = 0;
  for (const struct Axis* axis = chain->axes; axis < chain->axes + chain->rank; count *= axis++->extent) {
    const int64_t step = in_source ? axis->src : axis->dst, extent = axis->extent;
    if (count == 1)
      for (int64_t k = 0, at = 0; k < extent; k++, at += step) table[k] = at;
    else
      for (int64_t i = count; i < count * extent; i++) table[i] = table[i - count] + step;
  }
  return table;
}

Kernel* squares_for(int64_t item, int64_t rows, int64_t columns) {
  if (item == 3 && MIN(rows, columns) >= 8) return kernels()->pixels;
  if (item & (item - 1) || item >= LANE || MIN(rows, columns) * item < LANE) return NULL;
  return (rows * item >= kernels()->bytes ? kernels() : &portable)->squares;
}

// For when the source's inner axis is not the output's.
static Kernel* turning(struct Route* route, size_t inner) {
  struct Pane* pane = &route->pane;
  struct Axis* first = &route->outer[inner];
  if (first->src < 0) {
    route->start = (struct Axis){1, (first->extent - 1) * first->src, (first->extent - 1) * first->dst};
    first->src *= -1, first->dst *= -1;
  }
  const int64_t item = pane->item;
  struct Chain rows, columns;
  rows.count = columns.count = 1, rows.rank = columns.rank = 0, rows.step = item, columns.step = first->src;
  extend(&columns, route, true);
  for (bool more = true; more;)  // The shorter has the first claim.
    more = rows.count <= columns.count ? extend(&rows, route, false) || extend(&columns, route, true)
                                       : extend(&columns, route, true) || extend(&rows, route, false);
  Kernel* kernel = NULL;
  const int64_t side = columns.step == item && !(item & (item - 1)) ? LANE / item : 0;
  if (rows.count > 1 && rows.count < side &&
      follows(&columns, route, false, rows.count * item, side << rows.count % 2)) {
    kernel = kernels()->interleave;
  } else if (columns.count < side && follows(&rows, route, true, columns.count * item, side << columns.count % 2)) {
    kernel = kernels()->deinterleave;
  } else if (rows.count < side) {  // Squares can do with few columns, but not with few rows.
    shorten(&columns, route, 1);
    while (extend(&rows, route, false) || extend(&columns, route, true)) {
    }
  }
  // A skinny kernel needs no table for its long side.
  if (kernel == kernels()->interleave) pane->row = tabulate(route->tables, &rows, true);
  else if (kernel) pane->column = tabulate(route->tables, &columns, false);
  else if (rows.count + columns.count <= TABLE) {
    if (columns.step == item) kernel = squares_for(item, rows.count, pane->end && side ? side : columns.count);
    if (!kernel && rows.count >= 4 && columns.count >= 4) kernel = kernels()->items;
    if (kernel) pane->row = tabulate(route->tables, &rows, true);
    if (kernel) pane->column = tabulate(route->tables + rows.count, &columns, false);
    pane->reach = 0;
    for (size_t i = 0; i < rows.rank; i++) pane->reach += MAX(rows.axes[i].src, 0) * (rows.axes[i].extent - 1);
  }
  pane->rows = rows.count, pane->along = (struct Axis){columns.count, columns.step, 0};
  if (!kernel) shorten(&rows, route, 0), shorten(&columns, route, 0);
  return kernel;
}

// The axis with the least step in the output, unless its loop would be short and another's not.
static struct Axis take_loop(struct Route* route, int64_t enough) {
  if (!route->rank) return (struct Axis){1, 0, 0};
  size_t best = 0;
  for (size_t i = 1; i < route->rank; i++) {
    const int64_t more = MIN(route->outer[i].extent, enough) - MIN(route->outer[best].extent, enough);
    if (more > 0 || (!more && llabs(route->outer[i].dst) < llabs(route->outer[best].dst))) best = i;
  }
  return take(route, best);
}

// The first axis is the bytes of an item.
void choose_route(struct Route* route, const struct Axis* axes, size_t rank, bool downwards, uintptr_t end) {
  const int64_t item = route->pane.item = axes[0].extent;
  size_t inner = 0;
  route->pane.downwards = downwards, route->pane.end = end, route->rank = 0, route->start = (struct Axis){0};
  for (size_t i = 1; i < rank; i++) {
    if (axes[i].extent == 1) continue;
    route->outer[route->rank] = axes[i];
    if (axes[i].src && llabs(axes[i].src) < llabs(route->outer[inner].src)) inner = route->rank;
    route->rank++;
  }
  const bool plain = item >= LINE || (item >= 8 && downwards && route->rank && route->outer[0].extent >= 16);
  route->kernel = inner && !plain ? turning(route, inner) : NULL;
  if (!route->kernel) {
    route->kernel = kernels()->line;
    route->pane.along = take_loop(route, item < LINE ? 12 : 1);
  }
  route->pane.batch = take_loop(route, item < LINE ? 4 : 1);
}

static void repeat(const struct Route* route, size_t rank, uintptr_t src, char* dst) {
  if (!rank--) return route->kernel(&route->pane, src, dst);
  const struct Axis axis = route->outer[rank];
  for (int64_t i = 0; i < axis.extent; i++) repeat(route, rank, src + i * axis.src, dst + i * axis.dst);
}

void follow(const struct Route* route, uintptr_t src, char* dst) {
  repeat(route, route->rank, src + route->start.src, dst + route->start.dst);
}

// The engine's entry points: suppression, and the neighbour search behind crowd_attributes.
#include "candidates.hpp"
#include "parts.hpp"
#include "rotated.hpp"
#include "shapes.hpp"

namespace crowdnms::CROWDNMS_ISA {
namespace {

// Parts cannot stop at the cap as the one loop does, so they first try a higher score threshold. If
// enough boxes are kept above it, the boxes below it cannot matter.
template <class T>
int64_t suppress_in_parts(const Image<T>& image, const Rule& rule, const uint32_t* rows,
                          OpenRows open, const Kept<T>& kept, Arena& arena, const Poll& poll) {
  constexpr uint32_t kSamples = 64;
  if (open.size / 4 >= std::max<int64_t>(kept.capacity, kSamples)) {
    T sample[kSamples];
    for (uint32_t i = 0; i < kSamples; ++i) {
      // `max` drops a NaN that another thread may have written since the check.
      sample[i] = std::max(T(rule.score_floor), image.scores[sample_of(rows, open.size, i)]);
    }
    uint32_t* best = arena.take<uint32_t>(open.size + 1);
    for (size_t rank = 2 + 2 * kept.capacity * kSamples / open.size; rank < kSamples * 2 / 3;
         rank *= 4) {
      std::nth_element(sample, sample + rank, sample + kSamples, std::greater<T>());
      const T floor = sample[rank];
      uint32_t size = 0;
      for (const uint32_t* row = rows; row < rows + open.size; ++row) {
        best[size] = *row;
        size += image.scores[*row] > floor;
      }
      if (size < kept.capacity) continue;
      Rule strict = rule;
      strict.score_floor = floor;
      if (Parts<T>(image, strict, kept, arena).run(best, {size, open.lack_area}, poll) ==
          kept.capacity)
        return kept.capacity;
    }
  }
  return Parts<T>(image, rule, kept, arena).run(rows, open, poll);
}

template <class T>
CROWDNMS_INLINE int64_t suppress_rows(const Image<T>& image, const Rule& rule, const uint32_t* rows,
                                      OpenRows open, const Kept<T>& kept, Arena& arena,
                                      const Poll& poll) {
  auto differs = [&](uint32_t row) { return image.classes[row] != image.classes[*rows]; };
  Image<T> own = image;
  if (own.classes && std::none_of(rows, rows + open.size, differs)) own.classes = nullptr;
  if (own.classes || kept.groups || suits_regions(image, rule, open.size, kept.capacity) ||
      (open.lack_area && open.size > Tree<T>::kMostWithoutLevels))
    return suppress_in_parts(own, rule, rows, open, kept, arena, poll);

  if (GridLoop<T> loop(image, rule, arena); loop.run(rows, open.size, kept.capacity)) {
    for (uint32_t at = 0; at < loop.sure_count; ++at)
      kept.rows[at] = loop.sure[at], kept.scores[at] = image.scores[loop.sure[at]];
    return loop.sure_count;
  }

  Loop<T> loop(image, rule, rows, open.size, arena, poll);
  const uint32_t count = loop.run(kept.capacity);
  for (uint32_t at = 0; at < count; ++at)
    kept.rows[at] = loop.picks[at].row, kept.scores[at] = loop.picks[at].score;
  return count;
}

template <class T>
__attribute__((noinline)) int64_t suppress_rotated(Image<T> image, Rule rule, const uint32_t* rows,
                                                   OpenRows open, const Kept<T>& kept, Arena& arena,
                                                   const Poll& poll) {
  Rotated<T> measure(image, rule, arena);
  return suppress_rows(image, rule, rows, open, kept, arena, poll);
}

template <class T>
int64_t suppress(const Image<T>& image, const Rule& rule, const Kept<T>& kept, const Poll& poll) {
  Arena arena;
  uint32_t* rows = arena.take<uint32_t>(image.size + kLanes<T>);
  const OpenRows open = list_open_rows(image, rule, rows);
  if (open.size <= 0 || kept.capacity == 0) return std::min<int64_t>(open.size, 0);
  if (image.angles) return suppress_rotated(image, rule, rows, open, kept, arena, poll);
  return suppress_rows(image, rule, rows, open, kept, arena, poll);
}

template <class T>
int64_t suppress_shapes(const Shapes<T>& shapes, const Image<T>& given, const Rule& given_rule,
                        const Kept<T>& kept, const Poll& poll) {
  if (!given.size) return 0;
  Arena arena;
  Rule rule = given_rule;
  rule.shrink = 0;  // a shape may fill any part of its box
  auto run = [&](auto kind) {
    MeasureOf<T, decltype(kind)> measure(kind, poll);
    Image<T> image = given;
    image.boxes = measure.read_boxes(given, rule, arena);
    image.measure = &measure, image.threads = 1;
    return suppress(image, rule, kept, poll);
  };
  if (shapes.masks) return run(Masks<T>(shapes, rule, given.size, arena));
  if (shapes.areas) return run(Poses<T>(shapes, rule, given.size, arena));
  return run(GivenOverlaps<T>(shapes, given.scores));
}

template <class T>
void describe_slot(Loop<T>& loop, uint32_t slot, bool is_rotated, T gate,
                   const Neighbours<T>& out) {
  using V = Vec<T>;
  const uint32_t row = loop.rows[slot];
  const Boxes<T> box = loop.tree.box(slot);
  V density{}, count{}, partner = splat(T(row));
  loop.tree.template for_each_near<false>(slot, [&](const Pack<T>& pack, size_t number) {
    V inter = box.intersection(pack.boxes), iou = box.overlap(inter, box.area(), pack.area, false);
    Mask<V> touches = (inter > 0) & (pack.row != T(row)) & (pack.score == 0);
    if (is_rotated) iou = loop.measure(row, number, touches), touches = iou > 0;
    Mask<V> closer = (iou > density) | ((iou == density) & (iou > 0) & (pack.row < partner));
    count = select(touches & (iou >= gate), count + 1, count);
    density = select(touches & closer, iou, density);
    partner = select(touches & closer, pack.row, partner);
  });
  V most = highest(density);
  out.density[row] = most[0];
  out.partner[row] = lowest(select(density == most, partner, splat(kInfinity<T>)))[0];
  out.count[row] = total(count)[0];
}

template <class T>
int64_t describe(const Image<T>& given, const Rule& given_rule, const Neighbours<T>& out,
                 const Poll& poll) {
  Image<T> image = given;
  Rule rule = given_rule;
  rule.shrink = 0;                                  // density counts any overlap, however small
  rule.check_values = true, rule.score_floor = -1;  // every row gets an answer
  Arena arena;
  uint32_t* rows = arena.take<uint32_t>(image.size + kLanes<T>);
  const OpenRows open = list_open_rows(image, rule, rows);
  if (open.size <= 0) return open.size;
  std::optional<Rotated<T>> measure;
  if (image.angles) measure.emplace(image, rule, arena);
  for (uint32_t row = 0; row < image.size; ++row)
    out.density[row] = out.count[row] = 0, out.partner[row] = row;
  for_each_class(image, rule, rows, open, arena, poll,
                 [&](const uint32_t* own, uint32_t size, const Poll& own_poll) {
                   Arena own_arena;
                   Loop<T> loop(image, rule, own, size, own_arena, own_poll);
                   for (uint32_t slot = 0; slot < size; ++slot)
                     describe_slot(loop, slot, image.angles, T(rule.gate), out);
                 });
  return open.size;
}

}  // namespace

const Engines engines{{suppress<float>, describe<float>, suppress_shapes<float>},
                      {suppress<double>, describe<double>, suppress_shapes<double>},
                      find_candidates};

}  // namespace crowdnms::CROWDNMS_ISA

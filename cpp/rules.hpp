// The weight that a kept box M gives to the boxes that it hits. crowdnms/reference.py has the same
// rules in plain form.
//
// A rule is built once, told of each M by `keep`, and then asked for weights. `state` holds one
// number for each slot, if the rule declares that it needs it. It starts as `count`, or else 0.
#pragma once

#include "tree.hpp"

namespace crowdnms::CROWDNMS_ISA {

// Its state, if it has one, is the row that leads the box's group.
template <class T, bool TracksLeaders = false>
struct HardRule {
  using V = Vec<T>;
  static constexpr bool kRescores = false, kHasState = TracksLeaders;
  HardRule(const Image<T>&, const Rule&) {}
  void keep(const Pick<T>&, const Boxes<T>&, const V*) {}
};

// The usual, linear decay gets a loop of its own, in which exp does not crowd the registers.
template <class T, bool IsLinear = false>
class DecayRule {
 public:
  using V = Vec<T>;
  static constexpr bool kRescores = true, kHasState = false;
  DecayRule(const Image<T>&, const Rule& rule) : decay_(rule.decay), sigma_(rule.sigma) {}
  void keep(const Pick<T>&, const Boxes<T>&, const V*) {}

  CROWDNMS_INLINE V weight(const Boxes<T>&, V iou, Mask<V>, V*) const {
    if (IsLinear || decay_ == kLinear) return 1 - iou;
    return decay_ == kGaussian ? exp(iou * iou / -sigma_) : V{};
  }

 private:
  int decay_;
  T sigma_;
};

// Its state is 1 for a rescued box.
template <class T>
class NohRule {
 public:
  using V = Vec<T>;
  static constexpr bool kRescores = true, kHasState = true;
  NohRule(const Image<T>& image, const Rule& rule)
      : image_(image), rule_(rule), fallback_(image, rule) {}

  void keep(const Pick<T>& pick, const Boxes<T>& box, const V* states) {
    kept_ = box;
    nearby_ = image_.nearby + size_t(4) * pick.row;
    crowded_ = image_.density[pick.row] >= T(rule_.density_threshold);
    rescued_ = states[pick.slot / kLanes<T>][pick.slot % kLanes<T>] != 0;
  }

  CROWDNMS_INLINE V weight(const Boxes<T>& b, V iou, Mask<V> hit, V* rescued) const {
    if (rescued_) return V{};
    if (!crowded_) return fallback_.weight(b, iou, hit, rescued);
    if (!bits(hit)) return V{};
    V w = kept_.width(), h = kept_.height();
    V dx = ((b.x1 - kept_.x1) + (b.x2 - kept_.x2)) * T(0.5) / w - nearby_[0];
    V dy = ((b.y1 - kept_.y1) + (b.y2 - kept_.y2)) * T(0.5) / h - nearby_[1];
    V dw = log(b.width() / w) - nearby_[2], dh = log(b.height() / h) - nearby_[3];
    // Lanes that are not hit would underflow, which is slow on some processors.
    V distance = select(hit, dx * dx + dy * dy + dw * dw + dh * dh, V{});
    V likelihood = exp(distance / -T(rule_.nearby_spread));
    *rescued = select(hit & (likelihood >= T(rule_.rescue_weight)), splat(T(1)), *rescued);
    return likelihood;
  }

 private:
  const Image<T>& image_;
  const Rule& rule_;
  DecayRule<T> fallback_;
  Boxes<T> kept_{};
  const T* nearby_ = nullptr;
  bool crowded_ = false, rescued_ = false;
};

// Its state is the box's remaining count.
template <class T>
class MaRule {
 public:
  using V = Vec<T>;
  static constexpr bool kRescores = true, kHasState = true;
  MaRule(const Image<T>& image, const Rule& rule)
      : image_(image), n_t_(rule.gate), c1_(rule.c1), c2_(rule.c2), c3_(rule.c3) {}

  void keep(const Pick<T>& pick, const Boxes<T>&, const V*) {
    n_m_ = std::max(n_t_, image_.density[pick.row]);
  }

  CROWDNMS_INLINE V weight(const Boxes<T>&, V iou, Mask<V> hit, V* count) const {
    const V one = splat(T(1));
    Mask<V> is_weak = iou < n_m_, spent = *count < 0;
    *count = select(hit, *count - 1, *count);
    V weak = select(is_weak & hit, 1 - (iou - n_t_), one);
    V strong = n_m_ > 0 ? c1_(select(hit & ~is_weak, n_m_ / iou, one)) : V{};
    return select(spent, select(is_weak, c2_(weak), c3_(strong)), select(is_weak, weak, strong));
  }

 private:
  const Image<T>& image_;
  T n_t_, n_m_ = 0;
  Power<T> c1_, c2_, c3_;
};

}  // namespace crowdnms::CROWDNMS_ISA

#include "algorithms/reduce/reduce.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "algorithms/reduce/float_mode.h"
#include "algorithms/reduce/kernel_table.h"
#include "algorithms/reduce/targets.h"

// Highway compiles what follows, down to HWY_ONCE, once for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "algorithms/reduce/reduce.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle)
#include <hwy/highway.h>

#include "algorithms/reduce/formats-inl.h"
#include "algorithms/reduce/operators-inl.h"
#include "algorithms/reduce/quantized-inl.h"
#include "algorithms/reduce/weighted_sum-inl.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {
namespace {

/// Reduces one stretch of elements at a time. It loads all of a stretch before it stores any, which is
/// what lets an output be an input.
template <class Format, class Op, class Pointers>
struct Stretch {
  using Stored = typename Format::Stored;
  static constexpr bool splits = std::is_same_v<Format, Brain>;

  template <class D>
  HWY_INLINE void one_vector(D d, std::size_t at) const {
    auto total = op.prepare(d, Format::load(d, input(0) + at));
    for (std::size_t index = 1; index < inputs.size(); ++index) {
      total = Op::combine(d, total, op.prepare(d, Format::load(d, input(index) + at)));
    }
    store(hn::Rebind<Stored, D>(), Format::encode(d, op.finish(d, total)), at);
  }

  /// Four totals share the loop over the inputs, and hide the latency of combining.
  template <class D>
  HWY_INLINE void four_vectors(D d, std::size_t at) const {
    const std::size_t middle = at + 2 * hn::Lanes(d);
    auto [total0, total1] = load_two(d, input(0) + at);
    auto [total2, total3] = load_two(d, input(0) + middle);
    for (std::size_t index = 1; index < inputs.size(); ++index) {
      const auto [next0, next1] = load_two(d, input(index) + at);
      const auto [next2, next3] = load_two(d, input(index) + middle);
      total0 = Op::combine(d, total0, next0);
      total1 = Op::combine(d, total1, next1);
      total2 = Op::combine(d, total2, next2);
      total3 = Op::combine(d, total3, next3);
    }
    store_two(d, op.finish(d, total0), op.finish(d, total1), at);
    store_two(d, op.finish(d, total2), op.finish(d, total3), middle);
  }

  /// Inputs often lie in another core's cache. The arithmetic of 16-bit floats leaves the CPU too little
  /// room to ask for enough of them at once by itself: asking 4 KiB ahead made their allreduce 1.4 times as
  /// fast on an EPYC with AVX-512. On one with AVX2 it cost 5 to 10%, for float32 too.
  HWY_INLINE void prefetch(std::size_t at, std::size_t step, std::size_t count) const {
    const std::size_t ahead = at + 4096 / sizeof(Stored);
    if (ahead + step > count) return;
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      for (std::size_t line = 0; line < step; line += 64 / sizeof(Stored))
        __builtin_prefetch(input(index) + ahead + line);
    }
  }

  template <class D>
  struct Two {
    hn::Vec<D> first;
    hn::Vec<D> second;
  };

  template <class D>
  HWY_INLINE Two<D> load_two(D d, const Stored* from) const {
    if constexpr (splits) {
      auto even = hn::Zero(d);
      auto odd = hn::Zero(d);
      Format::load_split(d, from, even, odd);
      return {op.prepare(d, even), op.prepare(d, odd)};
    } else {
      return {op.prepare(d, Format::load(d, from)), op.prepare(d, Format::load(d, from + hn::Lanes(d)))};
    }
  }

  template <class D>
  HWY_INLINE void store_two(D d, hn::Vec<D> first, hn::Vec<D> second, std::size_t at) const {
    if constexpr (splits) {
      store(hn::Repartition<Stored, D>(), Format::encode_split(d, first, second), at);
    } else {
      store(hn::Rebind<Stored, D>(), Format::encode(d, first), at);
      store(hn::Rebind<Stored, D>(), Format::encode(d, second), at + hn::Lanes(d));
    }
  }

  template <class D>
  HWY_INLINE void store(D d, hn::Vec<D> v, std::size_t at) const {
    hn::StoreU(v, d, reinterpret_cast<Stored*>(out) + at);
  }

  HWY_INLINE const Stored* input(std::size_t index) const {
    return reinterpret_cast<const Stored*>(inputs[index]);
  }

  Op op;
  Pointers inputs;
  std::byte* out;
};

template <class Op>
HWY_INLINE Op make_operator(double divisor, std::size_t inputs) {
  if constexpr (std::is_base_of_v<Average, Op>) {
    return Op(divisor, inputs);
  } else {
    return Op();
  }
}

template <std::size_t bytes>
HWY_INLINE void copy_vectors(SideCopy refill, std::size_t offset) {
  constexpr hn::ScalableTag<std::uint8_t> d;
#pragma GCC unroll 4
  for (std::size_t at = 0; at < bytes; at += hn::MaxLanes(d)) {
    hn::StoreU(hn::LoadU(d, reinterpret_cast<const std::uint8_t*>(refill.from) + offset + at), d,
               reinterpret_cast<std::uint8_t*>(refill.to) + offset + at);
  }
}

/// The tail goes in ever narrower vectors, so that nothing beyond the last element is touched: the next
/// cache line may be one that another rank is writing.
template <class Format, class Op, class Pointers>
HWY_NOINLINE void walk(double divisor, Pointers inputs, std::size_t count, std::byte* out, SideCopy refill) {
  using Lane = typename Format::Lane;
  constexpr hn::ScalableTag<Lane> full;
  constexpr hn::CappedTag<Lane, 16 / sizeof(Lane)> narrow;
  constexpr std::size_t full_lanes = hn::MaxLanes(full);
  constexpr std::size_t narrow_lanes = hn::MaxLanes(narrow);
  const Stretch<Format, Op, Pointers> stretch{make_operator<Op>(divisor, inputs.size()), inputs, out};

  constexpr std::size_t element = sizeof(typename Format::Stored);

  std::size_t at = 0;
  std::size_t refilled = 0;
  if constexpr (full_lanes > 1) {
    if (count >= narrow_lanes) {
      for (; count - at >= 4 * full_lanes; at += 4 * full_lanes) {
        if constexpr (element < sizeof(Lane) && full_lanes >= 16) stretch.prefetch(at, 4 * full_lanes, count);
        stretch.four_vectors(full, at);
        if (refill.to != nullptr) copy_vectors<4 * full_lanes * element>(refill, at * element);
      }
      refilled = at * element;
      if constexpr (full_lanes > narrow_lanes) {
        for (; count - at >= full_lanes; at += full_lanes) stretch.one_vector(full, at);
      }
      for (; count - at >= narrow_lanes; at += narrow_lanes) stretch.one_vector(narrow, at);
    }
  }
  for (; at < count; ++at) stretch.one_vector(hn::CappedTag<Lane, 1>(), at);
  if (refill.to != nullptr)
    std::memcpy(refill.to + refilled, refill.from + refilled, count * element - refilled);
}

/// Sums of two inputs are the commonest call, so they get code with no loop over the inputs.
template <class Format, class Op>
void kernel(double divisor, Inputs inputs, std::size_t count, std::byte* out, SideCopy refill) {
  if constexpr (std::is_base_of_v<Sum, Op>) {
    if (inputs.size() == 2) [[likely]] {
      return walk<Format, Op>(divisor, std::array{inputs[0], inputs[1]}, count, out, refill);
    }
  }
  walk<Format, Op>(divisor, inputs, count, out, refill);
}

/// No CPU divides vectors of integers. A float with bits to spare gives the same truncated quotient, in
/// a loop that the compiler vectorises.
template <class T>
void integer_average(double divisor, Inputs inputs, std::size_t count, std::byte* out, SideCopy refill) {
  using Exact = std::conditional_t<sizeof(T) == 1, float, std::conditional_t<sizeof(T) == 4, double, T>>;
  kernel<Native<std::make_unsigned_t<T>>, Sum>(divisor, inputs, count, out, refill);
  auto* const values = reinterpret_cast<T*>(out);
  const auto by = static_cast<Exact>(divisor);
  for (std::size_t at = 0; at < count; ++at) values[at] = static_cast<T>(static_cast<Exact>(values[at]) / by);
}

/// Only comparing and dividing look at the sign.
template <class T, class Bits = Native<std::make_unsigned_t<T>>>
constexpr KernelsByOp integer_kernels = {kernel<Bits, Sum>,
                                         kernel<Bits, Product>,
                                         kernel<Native<T>, Min>,
                                         kernel<Native<T>, Max>,
                                         integer_average<T>,
                                         kernel<Bits, BitAnd>,
                                         kernel<Bits, BitOr>,
                                         kernel<Bits, BitXor>,
                                         std::is_same_v<T, std::uint8_t> ? block_sum_kernel : nullptr};

template <class Format, class Avg = Average>
constexpr KernelsByOp float_kernels = {kernel<Format, Sum>, kernel<Format, Product>, kernel<Format, Min>,
                                       kernel<Format, Max>, kernel<Format, Avg>};

/// Converts whole vectors of `d` from `at` on, and returns where it stopped.
template <class Format, class D>
HWY_INLINE std::size_t widen_from(D d, std::size_t at, const std::byte* in, std::size_t count, float scale,
                                  std::byte* out) {
  for (; count - at >= hn::Lanes(d); at += hn::Lanes(d)) {
    const auto wide = Format::load(d, reinterpret_cast<const typename Format::Stored*>(in) + at);
    hn::StoreU(hn::Mul(wide, hn::Set(d, scale)), d, reinterpret_cast<float*>(out) + at);
  }
  return at;
}

template <class Format, class D>
HWY_INLINE std::size_t narrow_from(D d, std::size_t at, const std::byte* in, std::size_t count,
                                   std::byte* out) {
  using Stored = typename Format::Stored;
  for (; count - at >= hn::Lanes(d); at += hn::Lanes(d)) {
    const auto wide = hn::LoadU(d, reinterpret_cast<const float*>(in) + at);
    hn::StoreU(Format::encode(d, wide), hn::Rebind<Stored, D>(), reinterpret_cast<Stored*>(out) + at);
  }
  return at;
}

template <class Format>
void widen_kernel(const std::byte* in, std::size_t count, float scale, std::byte* out) {
  const std::size_t tail = widen_from<Format>(hn::ScalableTag<float>(), 0, in, count, scale, out);
  widen_from<Format>(hn::CappedTag<float, 1>(), tail, in, count, scale, out);
}

template <class Format>
void narrow_kernel(const std::byte* in, std::size_t count, std::byte* out) {
  const std::size_t tail = narrow_from<Format>(hn::ScalableTag<float>(), 0, in, count, out);
  narrow_from<Format>(hn::CappedTag<float, 1>(), tail, in, count, out);
}

void copy_kernel(SideCopy first, SideCopy second, SideCopy third, std::size_t bytes) {
  constexpr std::size_t step = 64;
  std::size_t at = 0;
  for (; bytes - at >= step; at += step) {
    copy_vectors<step>(first, at);
    if (second.to != nullptr) copy_vectors<step>(second, at);
    if (third.to != nullptr) copy_vectors<step>(third, at);
  }
  for (const SideCopy& copy : {first, second, third}) {
    if (copy.to != nullptr) std::memcpy(copy.to + at, copy.from + at, bytes - at);
  }
}

using Float8E4 = SmallFloat<Float8E4M3Format>;
using Float8E5 = SmallFloat<Float8E5M2Format>;

template <class Format>
constexpr FloatKernels conversions = {widen_kernel<Format>, narrow_kernel<Format>};
template <class Format>
constexpr FloatKernels training_kernels = {widen_kernel<Format>, narrow_kernel<Format>,
                                           quantize_kernel<Format>, dequantize_kernel<Format>,
                                           weighted_sum_kernel<Format>};

constexpr KernelTable kernels = {
    HWY_TARGET,
    {integer_kernels<std::int8_t>, integer_kernels<std::uint8_t>, integer_kernels<std::int32_t>,
     integer_kernels<std::uint32_t>, integer_kernels<std::int64_t>, integer_kernels<std::uint64_t>,
     float_kernels<Half>, float_kernels<Brain, ScaledAverage>, float_kernels<Native<float>>,
     float_kernels<Native<double>>, float_kernels<Float8E4>, float_kernels<Float8E5>},
    {training_kernels<Half>, training_kernels<Brain>, training_kernels<Native<float>>, FloatKernels(),
     conversions<Float8E4>, conversions<Float8E5>},
    copy_kernel};

}  // namespace
}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace collectives::detail {

namespace {

// This is HWY_DYNAMIC_DISPATCH taken apart, to reach a kernel in one indirect call where it makes three.
// Entry 0 stands for "no target chosen yet".
constexpr auto kernels_by_target = std::to_array<const KernelTable*>(
    {nullptr, HWY_CHOOSE_TARGET_LIST(kernels), HWY_CHOOSE_FALLBACK(kernels)});

/// Null until this file's statics are initialised, which a caller's own statics need not wait for.
const hwy::ChosenTarget* const chosen_target = &hwy::GetChosenTarget();

const KernelTable& choose_kernels() {
  hwy::ChosenTarget& chosen = hwy::GetChosenTarget();
  for (;;) {
    if (const auto* kernels = kernels_by_target[chosen.GetIndex()]) return *kernels;
    chosen.Update(hwy::SupportedTargets());
  }
}

HWY_NOINLINE void reduce_slowly(const Reduction& reduction, Inputs inputs, std::size_t count, std::byte* out,
                                SideCopy refill) {
  const DefaultFloatMode mode;
  choose_kernels().find(reduction)(reduction.divisor, inputs, count, out, refill);
}

}  // namespace

void reduce(const Reduction& reduction, std::span<const std::byte* const> inputs, std::size_t count,
            std::byte* out, SideCopy refill) noexcept {
  const auto* kernels = chosen_target != nullptr ? kernels_by_target[chosen_target->GetIndex()] : nullptr;
  if (kernels != nullptr && DefaultFloatMode::is_set()) [[likely]] {
    kernels->find(reduction)(reduction.divisor, inputs, count, out, refill);
  } else {
    reduce_slowly(reduction, inputs, count, out, refill);
  }
}

void copy_in_step(SideCopy first, SideCopy second, SideCopy third, std::size_t bytes) noexcept {
  choose_kernels().copy_in_step(first, second, third, bytes);
}

void widen(DataType type, const std::byte* in, std::size_t count, float scale, std::byte* out) noexcept {
  const DefaultFloatMode mode;
  choose_kernels().of_float(type).widen(in, count, scale, out);
}

void narrow(DataType type, const std::byte* in, std::size_t count, std::byte* out) noexcept {
  const DefaultFloatMode mode;
  choose_kernels().of_float(type).narrow(in, count, out);
}

void weighted_sum(DataType type, std::span<const Term> terms, std::size_t count, std::byte* out) noexcept {
  const DefaultFloatMode mode;
  choose_kernels().of_float(type).weighted_sum(terms, count, out);
}

void quantize(DataType type, const std::byte* in, std::size_t count, float scale,
              QuantizedBlock* out) noexcept {
  const DefaultFloatMode mode;
  choose_kernels().of_float(type).quantize(in, count, scale, out);
}

void dequantize(DataType type, const QuantizedBlock* in, std::size_t count, std::byte* out) noexcept {
  const DefaultFloatMode mode;
  choose_kernels().of_float(type).dequantize(in, count, out);
}

std::vector<SimdTarget> simd_targets() {
  std::vector<SimdTarget> targets;
  for (const std::int64_t bit : hwy::SupportedAndGeneratedTargets()) {
    targets.push_back({bit, hwy::TargetName(bit)});
  }
  return targets;
}

std::string_view simd_target_in_use() noexcept { return hwy::TargetName(choose_kernels().target); }

}  // namespace collectives::detail
#endif

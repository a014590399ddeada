#include "soak/call.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/hash.h"

namespace collectives::soak {
namespace {

using detail::mix;

constexpr std::uint32_t guard = 0x5AFE5AFE;
constexpr std::uint32_t poisoned = 0xDEADDEAD;
/// Stands for the receiver of a block that is the same for all.
constexpr int anyone = -1;

}  // namespace

CheckedCall::CheckedCall(const Call& call, int rank, int size) : call_(call), rank_(rank), size_(size) {
  lay_out();
  in_ = fill(inputs_);
  std::size_t count = 0;
  for (const Ramp& ramp : results_) count += ramp.count;
  const bool starts_as_input =
      (call.kind == Kind::all_reduce && call.in_place) || (call.kind == Kind::broadcast && rank == call.root);
  out_ = starts_as_input ? in_ : Words(count + 1, guard);
}

std::size_t CheckedCall::count_of(int from, int to) const {
  if (is_transfer(call_.kind)) return call_.count + (from == rank_ ? call_.extra : 0);
  std::uint64_t choice = call_.count;
  if (call_.kind == Kind::reduce_scatter_v) choice = mix(call_.key, to);
  if (call_.kind == Kind::all_gather_v || call_.kind == Kind::all_to_all_v)
    choice = mix(mix(call_.key, to), from);
  return choice % (call_.count + 1) + call_.extra;
}

CheckedCall::Ramp CheckedCall::block(int from, int to) const {
  const std::uint64_t bits = mix(mix(mix(0, call_.key), from), to);
  return {count_of(from, to), static_cast<std::uint32_t>(bits), static_cast<std::uint32_t>(bits >> 32) | 1};
}

CheckedCall::Ramp CheckedCall::sum_for(int to) const {
  Ramp sum{count_of(0, to), 0, 0};
  for (int from = 0; from < size_; ++from) {
    sum.base += block(from, to).base;
    sum.slope += block(from, to).slope;
  }
  return sum;
}

void CheckedCall::lay_out() {
  const bool is_root = rank_ == call_.root;
  const auto give_each = [this] {
    for (int to = 0; to < size_; ++to) inputs_.push_back(block(rank_, to));
  };
  const auto take_from_each = [this](int to) {
    for (int from = 0; from < size_; ++from) results_.push_back(block(from, to));
  };
  switch (call_.kind) {
    case Kind::all_reduce:
    case Kind::reduce:
      inputs_ = {block(rank_, anyone)};
      if (is_root || call_.kind == Kind::all_reduce) results_ = {sum_for(anyone)};
      return;
    case Kind::reduce_scatter:
    case Kind::reduce_scatter_v:
      results_ = {sum_for(rank_)};
      return give_each();
    case Kind::broadcast:
      results_ = {block(call_.root, anyone)};
      if (is_root) inputs_ = results_;
      return;
    case Kind::all_gather:
    case Kind::all_gather_v:
    case Kind::gather:
      inputs_ = {block(rank_, anyone)};
      if (is_root || call_.kind != Kind::gather) take_from_each(anyone);
      return;
    case Kind::scatter:
      results_ = {block(call_.root, rank_)};
      if (is_root) give_each();
      return;
    case Kind::all_to_all:
    case Kind::all_to_all_v:
      give_each();
      return take_from_each(rank_);
    case Kind::barrier:
      return;
    default:
      inputs_ = {block(rank_, (rank_ + call_.root) % size_)};
      results_ = {block((rank_ + size_ - call_.root) % size_, rank_)};
  }
}

void CheckedCall::start(Communicator& group, const CallOptions& options) {
  const ConstBuffer in(in_.data(), in_.size() - 1, call_.type);
  const Buffer out(out_.data(), out_.size() - 1, call_.type);
  const auto counts = [](const std::vector<Ramp>& ramps) {
    std::vector<std::size_t> list(ramps.size());
    std::ranges::transform(ramps, list.begin(), &Ramp::count);
    return list;
  };
  const int to = (rank_ + call_.root) % size_;
  const int from = (rank_ + size_ - call_.root) % size_;
  switch (call_.kind) {
    case Kind::all_reduce:
      return group.all_reduce(call_.in_place ? out : in, out, call_.op, options);
    case Kind::reduce:
      return group.reduce(in, out, call_.root, call_.op, options);
    case Kind::reduce_scatter:
      return group.reduce_scatter(in, out, call_.op, options);
    case Kind::reduce_scatter_v:
      return group.reduce_scatter_v(in, counts(inputs_), out, call_.op, options);
    case Kind::broadcast:
      return group.broadcast(out, call_.root, options);
    case Kind::all_gather:
      return group.all_gather(in, out, options);
    case Kind::all_gather_v:
      return group.all_gather_v(in, out, counts(results_), options);
    case Kind::gather:
      return group.gather(in, out, call_.root, options);
    case Kind::scatter:
      return group.scatter(in, out, call_.root, options);
    case Kind::all_to_all:
      return group.all_to_all(in, out, options);
    case Kind::all_to_all_v:
      return group.all_to_all_v(in, counts(inputs_), out, counts(results_), options);
    case Kind::barrier:
      return group.barrier(options);
    case Kind::exchange:
      return group.exchange({Transfer::send(in, to, call_.key), Transfer::recv(out, from, call_.key)},
                            options);
    case Kind::send_recv: {
      // One rank of each cycle receives first, or all could wait to send.
      const bool receives_first = rank_ < std::gcd(size_, call_.root);
      if (receives_first) group.recv(out, from, call_.key, options);
      group.send(in, to, call_.key, options);
      if (!receives_first) group.recv(out, from, call_.key, options);
      return;
    }
    case Kind::isend_irecv:
      sending_ = group.isend(in, to, call_.key, options);
      receiving_ = group.irecv(out, from, call_.key, options);
  }
}

void CheckedCall::finish() {
  receiving_.wait();
  sending_.wait();
}

CheckedCall::Words CheckedCall::fill(const std::vector<Ramp>& ramps) {
  std::size_t count = 0;
  for (const Ramp& ramp : ramps) count += ramp.count;
  Words words(count + 1, guard);
  std::uint32_t* word = words.data();
  for (const Ramp ramp : ramps) {
    for (std::uint32_t index = 0; index < ramp.count; ++index) *word++ = ramp.base + index * ramp.slope;
  }
  return words;
}

std::string CheckedCall::compare(const Words& words, const std::vector<Ramp>& ramps, const char* name) {
  const std::uint32_t* word = words.data();
  for (const Ramp& ramp : ramps) {
    for (std::uint32_t index = 0; index < ramp.count; ++index, ++word) {
      const std::uint32_t expected = ramp.base + index * ramp.slope;
      if (*word == expected) continue;
      return fmt::format("element {} of the {} is {:#x}, not {:#x}", word - words.data(), name, *word,
                         expected);
    }
  }
  return *word == guard ? "" : fmt::format("the word after the {} has changed", name);
}

std::string CheckedCall::check() const {
  return compare(out_, results_, "output") + compare(in_, inputs_, "input");
}

void CheckedCall::poison() {
  // A transfer keeps its buffer until its own Work has ended.
  sending_ = {};
  receiving_ = {};
  std::ranges::fill(in_, poisoned);
  std::ranges::fill(out_, poisoned);
}

bool CheckedCall::is_untouched() const {
  const auto is_poison = [](std::uint32_t word) { return word == poisoned; };
  return std::ranges::all_of(in_, is_poison) && std::ranges::all_of(out_, is_poison);
}

}  // namespace collectives::soak

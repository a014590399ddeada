#include "checkpoint/slices.h"

#include "base/pages.h"
#include "base/text.h"
#include "base/wire.h"
#include "checkpoint/collective_step.h"
#include "checkpoint/image.h"

namespace collectives::detail {
namespace {

constexpr std::string_view slicing_task = "restoring a slice";

/// A run of the array's elements that a rank has or wants.
struct Extent {
  int rank = 0;
  DataType type{};
  std::size_t offset = 0;
  std::size_t count = 0;
};

struct Slicing {
  /// By the rank that saved it.
  std::map<int, Extent> saved;
  std::vector<Extent> wanted;
};

/// A collective. What it refuses, it refuses on all ranks.
Slicing agree_on_slicing(GroupCoordinator& group, std::string_view name, const std::string& own_report) {
  Slicing slicing;
  std::vector<std::string> subjects;
  std::string problem;
  const auto refuse = [&](const std::string& why) {
    throw_invalid("invalid argument in group {}, restoring a slice of {}: {}", quote(group.name()),
                  quote(name), why);
  };
  for (const std::string& report : group.all_gather_bytes(own_report)) {
    const int rank = static_cast<int>(subjects.size());
    WireReader reader(report);
    subjects.push_back(reader.get<std::string>());
    if (const auto theirs = reader.get<std::string>(); problem.empty() && !theirs.empty())
      problem = fmt::format("on rank {}, {}", rank, theirs);
    slicing.wanted.push_back(
        {rank, reader.get<DataType>(), reader.get<std::size_t>(), reader.get<std::size_t>()});
    while (!reader.done()) {
      const int saver = reader.get<int>();
      slicing.saved[saver] = {rank, reader.get<DataType>(), 0, reader.get<std::size_t>()};
    }
  }
  if (const auto violation =
          group.find_disagreement(subjects, "the ranks disagree on what to restore",
                                  "All must restore the same arrays, in the same order.")) {
    throw Error(*violation);
  }
  if (!problem.empty()) refuse(problem);
  if (slicing.saved.empty()) refuse("no rank saved a buffer of that name");

  const DataType type = slicing.saved.begin()->second.type;
  std::size_t total = 0;
  for (auto& [saver, slice] : slicing.saved) {
    if (slice.type != type)
      refuse(fmt::format("it was saved as both {} and {}", to_string(type), to_string(slice.type)));
    slice.offset = std::exchange(total, total + slice.count);
  }
  for (const Extent& wish : slicing.wanted) {
    if (wish.type == type && wish.offset <= total && wish.count <= total - wish.offset) continue;
    refuse(fmt::format("it was saved as {} x {}, but rank {} asks for {} x {} from element {} on",
                       to_string(type), total, wish.rank, to_string(wish.type), wish.count, wish.offset));
  }
  return slicing;
}

}  // namespace

void gather_slice(GroupCoordinator& group, const checkpoint::Restored& restored, std::string_view name,
                  std::size_t offset, const Buffer& out, Stream stream) {
  std::string problem;
  try {
    check_destination(name, out, stream);
  } catch (const Error& error) {
    problem = error.what();
  }
  WireWriter report;
  report.put(fmt::format("{} of version {}", quote(name), restored.own.version())).put(problem);
  report.put(out.type()).put(offset).put(out.count());
  std::map<int, ConstBuffer> own;
  const auto offer = [&](const checkpoint::SavedState& state) {
    const auto found = std::ranges::find(state.buffers(), name, &checkpoint::NamedBuffer::name);
    if (found == state.buffers().end()) return;
    own.emplace(Image::saver_of(state), found->data);
    report.put(Image::saver_of(state)).put(found->data.type()).put(found->data.count());
  };
  offer(restored.own);
  for (const auto& [lost, state] : restored.inherited) offer(state);
  const Slicing slicing = agree_on_slicing(group, name, report.take());

  collective_step(group, slicing_task, [&] {
    const std::shared_ptr<void> staged = out.device().is_cpu() ? nullptr : allocate_zeroed(out.size_bytes());
    const MutableBytes into(static_cast<std::byte*>(staged ? staged.get() : out.data()), out.size_bytes());
    const std::size_t element = size_of(out.type());
    std::vector<Transfer> transfers;
    for (const auto& [saver, slice] : slicing.saved) {
      const bool is_own = slice.rank == group.rank();
      for (const Extent& wish :
           is_own ? std::span(slicing.wanted) : std::span(slicing.wanted).subspan(group.rank(), 1)) {
        const std::size_t first = std::max(slice.offset, wish.offset);
        const std::size_t end = std::min(slice.offset + slice.count, wish.offset + wish.count);
        if (first >= end) continue;
        const auto part_of = [&](auto bytes, const Extent& whole) {
          return bytes.subspan((first - whole.offset) * element, (end - first) * element);
        };
        if (is_own) transfers.push_back(Transfer::send(part_of(bytes_of(own.at(saver)), slice), wish.rank));
        if (wish.rank == group.rank()) transfers.push_back(Transfer::recv(part_of(into, wish), slice.rank));
      }
    }
    if (!transfers.empty()) group.exchange(transfers);
    if (staged) copy_out(into, out, stream);
  });
}

}  // namespace collectives::detail

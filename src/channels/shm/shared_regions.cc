#include "channels/shm/shared_regions.h"

#include "base/errors.h"
#include "base/hash.h"
#include "base/wire.h"

namespace collectives::detail {

std::shared_ptr<std::byte> SharedRegions::allocate(std::size_t bytes, const Roster& roster, Watch& watch) {
  constexpr std::uint64_t topic = hash_text("shared region");
  Team& team = watch.team();
  const Fd file = make_memory_file(bytes);
  for (const int other : roster.team_ranks) team.send(other, topic, encode(bytes), file.get());
  const auto regions = std::make_shared<std::vector<Mapping>>();
  for (const int other : roster.team_ranks) {
    if (other == team.rank()) {
      regions->emplace_back(file, bytes, Mapping::Use::by_caller);
      continue;
    }
    const Message mail = team.receive(other, topic, watch);
    if (!mail.fd) throw_errno("receive shared memory", EMFILE);
    regions->emplace_back(mail.fd, WireReader(mail.body).get<std::size_t>(), Mapping::Use::read_only);
  }
  std::byte* own = (*regions)[roster.rank].data();
  std::erase_if(allocations_, [](const Allocation& allocation) { return allocation.regions.expired(); });
  allocations_.push_back({next_number_++, {own, bytes}, regions});
  return {regions, own};
}

SharedRegions::Location SharedRegions::locate(Bytes bytes) const {
  if (bytes.empty()) return {};
  for (const Allocation& allocation : allocations_) {
    const auto offset = reinterpret_cast<std::uintptr_t>(bytes.data()) -
                        reinterpret_cast<std::uintptr_t>(allocation.own.data());
    const bool inside = offset < allocation.own.size() && bytes.size() <= allocation.own.size() - offset;
    // A dropped region's addresses may be in use for something else.
    if (inside && !allocation.regions.expired()) return {allocation.number, offset};
  }
  return {Location::elsewhere};
}

std::shared_ptr<const std::byte> SharedRegions::view(int owner, Location location) const {
  const auto found = std::ranges::find(allocations_, location.allocation, &Allocation::number);
  const auto regions = found == allocations_.end() ? nullptr : found->regions.lock();
  if (!regions) return nullptr;
  return {regions, (*regions)[owner].data() + location.offset};
}

}  // namespace collectives::detail

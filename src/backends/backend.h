// All that a backend has to do: move data. Calls reach it validated, numbered and one at a time.
#pragma once

#include <collectives/channel.h>

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "call/completion.h"
#include "call/op.h"
#include "control/watch.h"

namespace collectives::detail {

/// What a group asks of its backend.
struct BackendRequest {
  BackendKind kind = BackendKind::automatic;
  bool for_device_group = false;
  /// This rank's device.
  Device device = Device::cpu();
  /// Whether any member's device may be a GPU. All members agree on it.
  bool has_gpus = false;
  /// Why this rank's device is the CPU, if it is.
  std::string_view why_cpu{};
  /// The user's own network. `kind` is then automatic.
  std::shared_ptr<ChannelProvider> channels{};
};

using SplitRanks = std::vector<std::vector<int>>;
using OnMatch = std::function<void(int sender)>;

/// Every wait goes through the call's Watch, which throws when the group fails or is aborted. Whatever
/// a backend throws, it has first let go of the call's CPU buffers. It throws invalid_argument only
/// before it has sent anything.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const noexcept = 0;
  virtual bool supports_capture() const noexcept { return false; }
  /// Whether a call on `stream` would be captured.
  virtual bool would_capture(Stream /*stream*/) const { return false; }

  /// Runs a collective, and compares the ranks' signatures (Watch::call()).
  virtual void run(const Op& op, Stream stream, Watch& watch) = 0;
  virtual void exchange(std::span<const Transfer> transfers, Stream stream, Watch& watch) = 0;
  /// Starts a transfer and does not wait for it. The backend outlives the result.
  virtual std::shared_ptr<Completion> post(const Transfer& transfer, Stream stream, Watch& watch) = 0;
  /// The same for a receive from any_peer. `on_match` gets the sender before the receive finishes, and may be
  /// called under a lock. Only CPU groups need it.
  virtual std::shared_ptr<Completion> post_from_any(const Transfer& receive, const OnMatch& on_match,
                                                    Stream stream, Watch& watch);
  /// Whether post() can take this transfer while another thread is in a call.
  virtual bool can_post_beside_a_call(const Transfer& /*transfer*/) const noexcept { return false; }
  /// The end of the last run() or exchange(), if that is still on `stream`.
  virtual std::shared_ptr<Completion> follow_last_call(Stream /*stream*/, Milliseconds /*timeout*/) {
    return nullptr;
  }
  /// Waits for the calls that were ordered on streams, and for all that is on `stream`.
  virtual void synchronize(std::optional<Stream> /*stream*/, Watch& /*watch*/) {}

  /// Every rank calls it. The default is memory that no other rank maps.
  virtual std::shared_ptr<std::byte> allocate_shared(std::size_t bytes, Watch& watch);

  /// Every rank of this backend calls it with the same lists. `child` watches the forming of this rank's
  /// new team; it is null, as is the result, on a rank in no list.
  virtual std::unique_ptr<Backend> split(const SplitRanks& lists, const BackendRequest& request, Watch* child,
                                         Watch& parent);
};

/// Why a backend cannot serve these plane ranks, as far as any rank can tell alone; empty if it can.
std::string why_unavailable(const BackendRequest& request, std::span<const Member> members,
                            std::span<const int> plane_ranks);

/// Every member of `watch`'s team calls it, and all make the same choice. A backend that was asked for
/// by name and cannot run is `unavailable` on all of them.
std::unique_ptr<Backend> make_backend(const BackendRequest& request, Watch& watch);

/// What the members of a device group find when they compare their devices. It is the same on all.
struct DeviceChoice {
  bool nccl = false;
  /// Whether any of them has another device than it had before.
  bool anyone_moved = false;
  /// Why the group cannot be formed, if it cannot.
  std::optional<Failure> objection{};
};

/// The two halves of make_backend(), for a split that has something to do between them.
DeviceChoice choose_for_devices(const BackendRequest& request, Device before, Watch& watch);
std::unique_ptr<Backend> make_chosen_backend(const DeviceChoice& choice, const BackendRequest& request,
                                             Watch& watch);

}  // namespace collectives::detail

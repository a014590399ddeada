// What the launchers of one job tell each other.
//
// They meet in node 0's store, and then node 0 holds a TLS link to each other node. A link's closing shows
// at once that a launcher is gone, which the store would not.
#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/config.h"
#include "launch/launch.h"
#include "launch/node_messages.h"
#include "net/connection.h"

namespace collectives::detail {

class StoreClient;
class StoreServer;

class Nodes {
 public:
  /// Hosts the store on node 0, and waits for all nodes until the configured timeout.
  Nodes(const JobSpec& spec, const Config& config);
  Nodes(const Nodes&) = delete;
  Nodes& operator=(const Nodes&) = delete;
  ~Nodes();

  int first_rank() const noexcept { return first_rank_; }
  int world_size() const noexcept { return world_size_; }
  std::uint16_t store_port() const noexcept { return store_port_; }
  /// Where this node's ranks find the store.
  const std::string& master_address() const noexcept { return master_address_; }
  /// A COLLECTIVES_JOIN: the store's address, and then some where the ranks open one if that is lost.
  std::string where_to_join() const;

  /// Adds the descriptors that are readable when receive() has work.
  void add_waits(std::vector<pollfd>& waits) const;
  /// Never waits.
  void receive();

  /// Stops every node, or under keep_going this one alone. Only the first failure counts.
  void fail(const JobFailure& failure);
  /// Why this node must stop.
  const std::optional<JobFailure>& failure() const noexcept { return failure_; }

  /// Notes that a rank has ended by itself: well, or under keep_going with `loss`.
  void note_end(const std::optional<JobFailure>& loss);
  /// Says that no rank runs here now, though a newcomer may be waiting.
  void report_ends();
  /// Says that this node's processes have all ended.
  void finish();
  /// Whether every node has finished or is lost. Then the nodes that are left agree on the outcome.
  bool all_finished() const noexcept;
  bool any_succeeded() const noexcept { return any_succeeded_; }
  /// Under keep_going, the failure of the rank that ended last. Another node's ranks count when it finishes.
  const std::optional<JobFailure>& last_loss() const noexcept { return last_loss_; }

  /// Tells the other launchers of a process that the job has left out.
  void pass_on_left_out(const std::string& process);
  /// Those that the others have told of.
  std::vector<std::string> take_left_out() { return std::exchange(left_out_, {}); }

 private:
  struct Link {
    Connection connection;
    std::string name;
    std::string received{};
    bool finished = false;
  };

  void rendezvous(const std::string& secret, TimePoint deadline);
  void add_link(Connection connection, std::string name);
  void send(bool finished);
  void send(const NodeMessage& message);
  void read_from(Link& link);
  void handle(Link& link, const NodeMessage& message);
  void announce_end();

  const JobSpec& spec_;
  std::shared_ptr<StoreServer> store_;
  /// While it is connected, the store refuses a second launcher with this node rank.
  std::unique_ptr<StoreClient> client_;
  std::uint16_t store_port_;
  std::string master_address_;
  std::vector<std::string> other_addresses_;
  int first_rank_ = 0;
  int world_size_;
  std::vector<Link> links_;
  std::optional<JobFailure> failure_;
  std::optional<JobFailure> last_loss_;
  std::vector<std::string> left_out_;
  bool finished_ = false;
  bool any_succeeded_ = false;
  bool has_unreported_ends_ = false;
};

}  // namespace collectives::detail

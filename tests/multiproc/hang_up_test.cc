// A peer that hangs up between a matcher's write and its read, which real sockets do only rarely.
#include <collectives/testing.h>

#include "backends/cpu/matcher.h"
#include "channels/multiplexer.h"
#include "groups/group.h"

namespace collectives::detail {
namespace {

class ClosingPipe final : public Pipe {
 public:
  explicit ClosingPipe(bool delivers) : delivers_(delivers) {}

  std::size_t max_payload() const noexcept override { return sizeof(int); }
  bool try_write(const Frame& /*frame*/, Bytes /*payload*/) override { return is_closed_ && delivers_; }
  std::optional<Arrival> peek() override {
    is_closed_ = true;
    throw BrokenChannel("closed");
  }
  void pop() override {}

 private:
  bool delivers_;
  bool is_closed_ = false;
};

COLLECTIVES_TEST(HangUp, BreaksASendOnlyIfTheMessageHadNotGone, 1) {
  GroupCoordinator world = init({.device = Device::cpu()});
  for (const bool delivers : {true, false}) {
    const std::array message{7};
    TransferProgress progress;
    Request send;
    send.reset(Transfer::send(message, 0), progress);
    std::vector<Request*> from_any;
    std::vector<Request*> finished;
    Matcher matcher(Access::cpu_group_of(world).team(), 0, std::make_unique<ClosingPipe>(delivers), from_any,
                    finished, *std::pmr::new_delete_resource());
    matcher.add(send);
    matcher.step();
    matcher.step();
    EXPECT_EQ(finished.size(), delivers ? 1U : 0U);
    EXPECT_EQ(matcher.breakage(), delivers ? "" : "closed");
  }
}

}  // namespace
}  // namespace collectives::detail

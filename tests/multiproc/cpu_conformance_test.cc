// The conformance suite on CPU buffers.
#include <set>

#include "channels/tuning.h"
#include "support/built_backends.h"
#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

Layout layout(const std::string& name, const std::string& asked_for, const std::vector<int>& hosts,
              Layout::Group group = Layout::Group::coordinator) {
  const std::size_t host_count = std::set(hosts.begin(), hosts.end()).size();
  const char* const chosen = host_count == 1 ? "shm" : host_count == hosts.size() ? "tcp" : "shm+tcp";
  const auto environment = [=](int rank) {
    auto variables = asking_for(asked_for);
    variables.insert({{"COLLECTIVES_HOST_ID", "host-" + std::to_string(hosts[rank])},
                      {"COLLECTIVES_SOCKET_IFNAME", "lo"},
                      {"COLLECTIVES_TIMEOUT", "60"}});
    return variables;
  };
  return {.name = name,
          .hosts = hosts,
          .backend = asked_for == "auto" ? chosen : asked_for,
          .environment = environment,
          .options = {.device = Device::cpu()},
          .group = group};
}

Layout shm(int ranks) { return layout("shm", "shm", std::vector(ranks, 0)); }
Layout tcp(int ranks) { return layout("tcp", "tcp", std::vector(ranks, 0), Layout::Group::cpu_group); }
Layout blocks(const std::vector<int>& hosts) { return layout("blocks", "auto", hosts); }
Layout interleaved(const std::vector<int>& hosts) { return layout("interleaved", "auto", hosts); }

std::vector<Layout> layouts() {
  std::vector all = {blocks({0}),
                     blocks({0, 0}),
                     blocks({0, 0, 1}),
                     blocks({0, 1, 1, 1}),
                     blocks({0, 0, 1, 2, 2, 2, 2}),
                     interleaved({0, 1}),
                     interleaved({0, 1, 0}),
                     interleaved({0, 1, 0, 1}),
                     interleaved({0, 1, 2, 0, 1, 2, 0})};
  all.push_back(layout("device_group", "auto", {0, 0, 0}, Layout::Group::device_group));
  all.back().traits.has_tags = false;
  for (const int ranks : {1, 2, 3, 4, 7}) all.insert(all.end(), {shm(ranks), tcp(ranks)});
  for (const std::string& backend : with_optional_backends({})) {
    for (const int ranks : {2, 3, 7}) all.push_back(layout(backend, backend, std::vector(ranks, 0)));
  }
  Layout& unencrypted = all.emplace_back(layout("unencrypted", "auto", {0, 1, 2}));
  unencrypted.environment = [environment = unencrypted.environment](int rank) {
    auto variables = environment(rank);
    variables["COLLECTIVES_ENCRYPT"] = "off";
    return variables;
  };
  return all;
}

std::vector<Layout> with_five_ranks_too() {
  std::vector all = layouts();
  all.insert(all.end(), {shm(5), tcp(5), blocks({0, 0, 0, 1, 1})});
  return all;
}

class OutputsPastTheCache : public LayoutTest {};

TEST_P(OutputsPastTheCache, AreRightWhateverTheirAlignment) {
  on_every_rank([](Rank& self) {
    Dice dice(self.size);
    for (const Kind kind : {Kind::all_reduce, Kind::reduce, Kind::reduce_scatter, Kind::broadcast,
                            Kind::all_gather, Kind::scatter, Kind::all_to_all}) {
      const DataType type = dice.pick(std::array{DataType::uint8, DataType::bfloat16, DataType::float32});
      // The fewest blocks that a rank with an output reads and writes.
      const std::size_t ranks = self.size;
      const std::size_t blocks = kind == Kind::broadcast || kind == Kind::scatter           ? 1
                                 : kind == Kind::all_to_all                                 ? 2 * ranks
                                 : kind == Kind::all_gather || kind == Kind::reduce_scatter ? ranks + 1
                                                                                            : 2;
      const std::size_t count =
          detail::past_cache_bytes(self.size) / size_of(type) / blocks + 1 + dice.below(100);
      Call call = random_call(self, dice, kind, type, ReduceOp::sum, count);
      for (const bool in_place : {false, true}) {
        call.in_place = in_place;
        check_call(self, call);
      }
    }
  });
}

const ::testing::PrintToStringParamName name;

INSTANTIATE_TEST_SUITE_P(Cpu, Conformance, ::testing::ValuesIn(layouts()), name);
INSTANTIATE_TEST_SUITE_P(Cpu, Numerics, ::testing::ValuesIn(with_five_ranks_too()), name);
INSTANTIATE_TEST_SUITE_P(Cpu, OutputsPastTheCache, ::testing::Values(shm(2), shm(3)), name);
INSTANTIATE_TEST_SUITE_P(Cpu, LargeCounts, ::testing::Values(shm(2), tcp(2), blocks({0, 0, 1})), name);

}  // namespace
}  // namespace collectives::test

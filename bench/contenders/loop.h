// The one timing loop of bench/compare. Each contender is a program that hands itself to it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "contenders/distance.h"
#include "workload/case.h"

namespace collectives::bench {

class Contender {
 public:
  virtual ~Contender() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual void run(const Case& call, const Arguments& arguments) = 0;
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) { return allocate_host(bytes); }
  virtual void barrier() = 0;
  /// Replaces each value with the largest that any rank has in its place.
  virtual void maximum(std::span<double> values) = 0;
};

struct Trial {
  Case call;
  /// Whether each rank writes its input again, untimed, before every call.
  bool rewrite = false;
  double batch_seconds = 0.002;
  /// The network interface whose traffic is counted, if any.
  std::string interface{};
  /// For two ranks that have a core each.
  DistanceMeter* meter = nullptr;
};

/// Times are in seconds, and are those of the slowest rank.
struct Timings {
  std::vector<double> batch_means;
  /// What the meter read before the first batch and after each.
  std::vector<double> distances;
  std::vector<double> single_calls;
  /// Sent and received through the interface, for each call.
  std::optional<double> interface_bytes;
};

/// Every rank calls this. Throws on every rank if any rank gets a wrong result.
Timings measure(Contender& contender, const Trial& trial);

/// A contender's main(). The arguments are BATCH_SECONDS CORES INTERFACE CASE..., where CORES lists one core
/// for each rank, CORES and INTERFACE may be "-", and a CASE is collective,type,bytes,in_place,rewrite.
/// Rank 0 prints one line of JSON for each case.
int contender_main(int argc, char** argv, const std::function<std::unique_ptr<Contender>()>& connect);

}  // namespace collectives::bench

// Slow, obvious versions of the simulator and the partitioner, which share no code with them.
#pragma once

#include <collectives/error.h>
#include <collectives/planner.h>

#include <cmath>
#include <limits>
#include <optional>
#include <string>

namespace collectives::pipeline::test {

inline bool close(double a, double b) { return std::abs(a - b) <= 1e-7 * std::max(a, b); }

/// The message of the Error that `call` throws with that code, or else why there is none.
template <class Call>
std::string refusal(const Call& call, ErrorCode code = ErrorCode::invalid_argument) {
  try {
    call();
  } catch (const Error& error) {
    return error.code() == code ? error.what() : "(another code)";
  }
  return "(nothing thrown)";
}

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

/// Of a file beside the public layer-cost files, if COLLECTIVES_PUBLIC_DATA leads to it.
std::optional<std::string> public_costs(const std::string& name);
inline constexpr const char* no_public_costs =
    "COLLECTIVES_PUBLIC_DATA names no folder with layers/*.json in it";

struct Problem {
  LayerCosts costs;
  PlanRequest request;
};

/// Small enough for brute force, with a bit of everything.
Problem random_problem(unsigned seed);
Problem random_zero_bubble_problem(unsigned seed);

struct Outcome {
  double step_time = 0;
  std::vector<double> memory;
  /// The most that a stage is over its limit.
  double excess = -std::numeric_limits<double>::infinity();
};

/// Plays the step lists, or a long stream, message by message.
Outcome play(const Problem& problem, const Plan& plan);

/// Each is infinite if there is no such plan.
struct Optimum {
  double step_time = std::numeric_limits<double>::infinity();
  double even_step_time = step_time;
  double excess = step_time;
};

/// Tries every split with every mode for every layer.
Optimum brute_force(const Problem& problem);

}  // namespace collectives::pipeline::test

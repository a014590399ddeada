// The tiny model in float64, written for clarity. It shares no code with the library.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "models/tiny_model.h"

namespace collectives::test {

/// A folder with a tiny model in it, and what that model computes.
class SlowModel {
 public:
  using Vector = std::vector<double>;

  explicit SlowModel(const TinyModel& shape = {});

  std::filesystem::path folder() const { return folder_.path(); }
  const std::vector<TinyTensor>& tensors() const noexcept { return tensors_; }

  /// Makes a tensor's last value NaN in the folder, which then has float32 in one file.
  void spoil(const std::string& name) const;

  /// The logits that follow each token.
  std::vector<Vector> logits(const std::vector<std::int32_t>& tokens) const;
  /// `found` has the logits that each of `added` was chosen from. Returns the largest error in any of them,
  /// relative to the largest logit of its row.
  double error_of(const std::vector<std::int32_t>& prompt, const std::vector<std::int32_t>& added,
                  std::span<const float> found) const;

 private:
  const TinyTensor* find(const std::string& name) const;
  Vector linear(const std::string& name, const Vector& in) const;
  Vector norm(const std::string& name, Vector in) const;
  Vector rotate(Vector heads, std::size_t position) const;
  Vector attend(const Vector& query, const std::vector<Vector>& keys,
                const std::vector<Vector>& values) const;

  TinyModel shape_;
  detail::Scratch folder_;
  std::vector<TinyTensor> tensors_;
};

}  // namespace collectives::test

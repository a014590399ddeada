#include <collectives/gradient_buckets.h>

#include <map>

#include "base/hash.h"
#include "call/validate.h"
#include "groups/bucket.h"
#include "groups/group.h"

namespace collectives {
namespace detail {
namespace {

void check_gradients(Group& group, std::span<const Buffer> gradients, const BucketOptions& options) {
  std::map<const void*, std::size_t> by_address;
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const Buffer& gradient = gradients[index];
    validate_buffer(fmt::format("gradient {}", index), gradient);
    Op op{.kind = OpKind::all_reduce,
          .in = gradient,
          .out = gradient,
          .reduction = options.op,
          .quantized = options.quantize};
    validate(op, 0, 1);
    if (gradient.device().is_cuda()) group.check_placement(gradient);
    if (gradient.count() == 0) continue;
    const auto after = by_address.lower_bound(gradient.data());
    for (const auto neighbour : {after, after == by_address.begin() ? after : std::prev(after)}) {
      if (neighbour != by_address.end() && buffers_overlap(gradient, gradients[neighbour->second]))
        throw_invalid("gradients {} and {} overlap; list a shared one once", neighbour->second, index);
    }
    by_address.emplace(gradient.data(), index);
  }
}

std::string describe_gradients(std::span<const Buffer> gradients, const BucketOptions& options) {
  std::size_t elements = 0;
  std::uint64_t digest = 0;
  for (const Buffer& gradient : gradients) {
    elements += gradient.count();
    digest = mix(mix(mix(digest, gradient.count()), static_cast<std::uint64_t>(gradient.type())),
                 gradient.device().is_cpu() ? 0 : 1);
  }
  return fmt::format("{} gradients of {} elements in all (layout {:08x}), {}{}, buckets of {} bytes",
                     gradients.size(), elements, digest >> 32, to_string(options.op),
                     options.quantize ? ", quantized" : "", options.bucket_bytes);
}

GroupCoordinator form_group_for(GroupCoordinator& parent, std::span<const Buffer> gradients,
                                const BucketOptions& options) {
  Group& cpu = Access::cpu_group_of(parent);
  try {
    check_gradients(cpu, gradients, options);
  } catch (const Error& error) {
    const auto turn = Access::take_turn(parent, OpKind::gradient_buckets);
    cpu.refuse_collective(OpKind::gradient_buckets, error);
  }
  if (const auto error = parent.find_disagreement(
          parent.all_gather_bytes(describe_gradients(gradients, options)),
          fmt::format("the ranks of {} disagree on their gradient buckets", cpu.team().label()),
          "Every rank must list gradients of the same types and counts, in the same order and kind of "
          "memory.")) {
    throw Error(*error);
  }
  return *parent.split_group({cpu.team().ranks()}, {.name = parent.name() + "/gradients"});
}

}  // namespace
}  // namespace detail

class GradientBuckets::State {
 public:
  State(GroupCoordinator& parent, std::vector<Buffer> gradients, const BucketOptions& options)
      : group_(detail::form_group_for(parent, gradients, options)),
        options_(options),
        gradients_(std::move(gradients)) {
    std::erase_if(gradients_, [](const Buffer& gradient) { return gradient.count() == 0; });
    std::optional<detail::DeviceScope> scope;
    if (std::ranges::any_of(gradients_, &Device::is_cuda, &Buffer::device)) {
      cuda_ = detail::load_cuda().cuda;
      scope.emplace(*cuda_, group_.device().index());
      stream_ = cuda_->make_stream();
    }
    for (const std::span<const Buffer> members : detail::Bucket::cut(gradients_, options.bucket_bytes)) {
      for (const Buffer& gradient : members) {
        marks_[gradient.data()] = {.bucket = buckets_.size(),
                                   .event = gradient.device().is_cuda() ? cuda_->make_event(false) : nullptr};
      }
      buckets_.emplace_back(members, stream_.get());
      unready_.push_back(members.size());
    }
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (works_.empty()) return;
    // A bucket that has started could otherwise wait for a rank that is itself waiting for this one.
    detail::Team& team = detail::Access::cpu_group_of(group_).team();
    detail::Failure cause = team.plane()->last_error_of(team.plane()->rank()).value_or(detail::Failure());
    if (!cause.is_absence())
      cause = team.own_failure(ErrorCode::peer_lost, "dropped its GradientBuckets in the middle of a step");
    group_.fail(detail::error_from(cause, team.plane()->world().members));
    finish();
  }

  void mark_ready(const ConstBuffer& gradient, Stream stream) {
    if (gradient.count() == 0) return;
    const std::lock_guard lock(mutex_);
    const auto mark = marks_.find(gradient.data());
    if (mark == marks_.end() || mark->second.is_ready) {
      detail::throw_invalid("invalid argument in {}, mark_ready: the buffer at {} {}",
                            detail::Access::cpu_group_of(group_).team().label(), gradient.data(),
                            mark == marks_.end() ? "is not one of the gradients"
                                                 : "has been marked already in this step, which wait() ends");
    }
    note_ready(mark->second, stream);
  }

  void wait(Stream stream) {
    const std::lock_guard lock(mutex_);
    for (auto& [address, mark] : marks_) {
      if (!mark.is_ready) note_ready(mark, stream);
    }
    finish();
    for (auto& [address, mark] : marks_) {
      mark.is_ready = false;
      ++unready_[mark.bucket];
    }
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct Mark {
    std::size_t bucket = 0;
    detail::Event event{};
    bool is_ready = false;
  };

  /// The error is left for wait(), since a layer that threw it would be blamed for it.
  template <class Step>
  void attempt(const Step& step) noexcept {
    try {
      step();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
  }

  void note_ready(Mark& mark, Stream stream) {
    mark.is_ready = true;
    --unready_[mark.bucket];
    if (error_) return;
    attempt([&] {
      std::optional<detail::DeviceScope> scope;
      if (cuda_ != nullptr) scope.emplace(*cuda_, group_.device().index());
      if (mark.event) cuda_->record(mark.event, stream);
      while (works_.size() < buckets_.size() && unready_[works_.size()] == 0)
        works_.push_back(group_.async([this, &bucket = buckets_[works_.size()]] { reduce(bucket); }));
    });
  }

  void reduce(const detail::Bucket& bucket) {
    for (const Buffer& gradient : bucket.gradients()) {
      if (gradient.device().is_cuda()) cuda_->order_after(marks_.at(gradient.data()).event, stream_.get());
    }
    bucket.reduce(group_, options_);
  }

  /// Afterwards nothing touches the gradients.
  void finish() noexcept {
    for (Work& work : std::exchange(works_, {})) attempt([&] { work.wait(); });
    if (cuda_ == nullptr) return;
    // Only copies are left, and after a failure perhaps a wait for the caller's own stream.
    attempt([&] {
      const detail::DeviceScope scope(*cuda_, group_.device().index());
      cuda_->synchronize(stream_.get());
    });
  }

  GroupCoordinator group_;
  BucketOptions options_;
  std::vector<Buffer> gradients_;
  const detail::Cuda* cuda_ = nullptr;
  detail::OwnedStream stream_;
  std::vector<detail::Bucket> buckets_;

  std::mutex mutex_;
  std::map<const void*, Mark> marks_;
  std::vector<std::size_t> unready_;  // by bucket
  std::vector<Work> works_;           // of the buckets that have started in this step
  std::exception_ptr error_;
};

GradientBuckets::GradientBuckets(GroupCoordinator group, std::vector<Buffer> gradients,
                                 const BucketOptions& options)
    : state_(std::make_unique<State>(group, std::move(gradients), options)) {}
GradientBuckets::GradientBuckets(GradientBuckets&& other) noexcept = default;
GradientBuckets& GradientBuckets::operator=(GradientBuckets&& other) noexcept = default;
GradientBuckets::~GradientBuckets() = default;

void GradientBuckets::mark_ready(ConstBuffer gradient, Stream stream) {
  state_->mark_ready(gradient, stream);
}
void GradientBuckets::wait(Stream stream) { state_->wait(stream); }

}  // namespace collectives

#include "groups/bucket.h"

#include <algorithm>

#include "base/memory.h"
#include "base/pages.h"

namespace collectives::detail {

std::vector<std::span<const Buffer>> Bucket::cut(std::span<const Buffer> gradients,
                                                 std::size_t bucket_bytes) {
  std::vector<std::span<const Buffer>> buckets;
  while (!gradients.empty()) {
    const Buffer& last = gradients.back();
    std::size_t count = 1;
    for (std::size_t bytes = last.size_bytes(); count < gradients.size(); ++count) {
      const Buffer& next = gradients[gradients.size() - count - 1];
      bytes += next.size_bytes();
      if (next.type() != last.type() || next.device() != last.device() || bytes > bucket_bytes) break;
    }
    buckets.push_back(gradients.last(count));
    gradients = gradients.first(gradients.size() - count);
  }
  return buckets;
}

Bucket::Bucket(std::span<const Buffer> gradients, Stream stream) : gradients_(gradients), stream_(stream) {
  const Buffer& first = gradients.front();
  std::size_t bytes = 0;
  bool is_contiguous = true;
  for (const Buffer& gradient : gradients) {
    is_contiguous &= reinterpret_cast<std::uintptr_t>(gradient.data()) ==
                     reinterpret_cast<std::uintptr_t>(first.data()) + bytes;
    bytes += gradient.size_bytes();
  }
  if (!is_contiguous)
    packed_ =
        first.device().is_cpu() ? allocate_zeroed(bytes) : load_cuda().cuda->allocate(bytes, stream, stream);
  whole_ = {packed_ ? packed_.get() : first.data(), bytes / size_of(first.type()), first.type(),
            first.device()};
}

void Bucket::copy(void* to, const void* from, std::size_t bytes) const {
  if (whole_.device().is_cuda()) return load_cuda().cuda->copy(to, from, bytes, stream_);
  copy_bytes(static_cast<std::byte*>(to), {static_cast<const std::byte*>(from), bytes});
}

void Bucket::reduce(Communicator& group, const BucketOptions& options) const {
  const std::span<const Buffer> to_copy = packed_ ? gradients_ : std::span<const Buffer>();
  auto* place = static_cast<std::byte*>(whole_.data());
  for (const Buffer& gradient : to_copy) {
    copy(place, gradient.data(), gradient.size_bytes());
    place += gradient.size_bytes();
  }
  group.all_reduce(whole_, options.op, {.stream = stream_, .quantize = options.quantize});
  place = static_cast<std::byte*>(whole_.data());
  for (const Buffer& gradient : to_copy) {
    copy(gradient.data(), place, gradient.size_bytes());
    place += gradient.size_bytes();
  }
}

}  // namespace collectives::detail

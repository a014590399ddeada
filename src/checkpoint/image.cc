#include "checkpoint/image.h"

#include <set>

#include "base/errors.h"
#include "base/sizes.h"
#include "base/text.h"
#include "base/wire.h"
#include "cuda/runtime.h"

namespace collectives::detail {
namespace {

/// More than an address space holds, and little enough that sums cannot overflow.
constexpr std::size_t most_state_bytes = std::size_t{1} << 46;

/// Where a buffer of that size starts. A large one starts on a page, since an EPYC 7003 takes four times as
/// long over a long copy whose target lies up to 512 bytes after its source within a page, as it would after
/// memory from malloc().
std::size_t start_of(std::size_t bytes, std::size_t earliest) {
  return round_up(earliest, bytes >= mib ? 4 * kib : Image::alignment);
}

const Cuda& cuda_for(Device device, Stream stream) {
  const CudaInstallation& installation = load_cuda();
  if (installation.cuda == nullptr) {
    throw_error(ErrorCode::unavailable, "cannot use cuda:{}: {}", device.index(), installation.problem);
  }
  if (device.index() < 0 || device.index() >= installation.device_count) {
    throw_invalid("a buffer is on cuda:{}, but the visible GPUs are numbered 0 to {}", device.index(),
                  installation.device_count - 1);
  }
  const DeviceScope scope(*installation.cuda, device.index());
  if (installation.cuda->is_capturing(stream))
    throw_invalid("a checkpoint's copies cannot be captured in a graph");
  return *installation.cuda;
}

void check_named_buffer(std::string_view name, const ConstBuffer& data, std::size_t bytes_before) {
  if (size_of(data.type()) == 0) {
    throw_invalid("the buffer {} has type {}, which is no DataType", quote(name),
                  static_cast<int>(data.type()));
  }
  if (data.count() > (most_state_bytes - bytes_before) / size_of(data.type())) {
    throw_invalid("the buffer {} has {} elements, but a state can have at most {} bytes", quote(name),
                  data.count(), most_state_bytes);
  }
  if (data.data() == nullptr && data.count() != 0) {
    throw_invalid("the buffer {} has {} elements, but is null", quote(name), data.count());
  }
}

}  // namespace

Image::Image(const std::vector<checkpoint::NamedBuffer>& state, Stream stream) : stream_(stream) {
  WireWriter table;
  std::set<std::string_view> names;
  std::size_t bytes = 0;
  for (const auto& [name, data] : state) {
    check_named_buffer(name, data, bytes);
    if (!names.insert(name).second)
      throw_invalid("two buffers are called {}, but names must differ", quote(name));
    bytes += data.size_bytes();
    table.put(name).put(data.type()).put(data.count());
    if (data.device().is_cpu() || data.count() == 0) continue;
    if (device_.is_cuda() && data.device() != device_) {
      throw_invalid("the buffer {} is on cuda:{}, but must be on the CPU or, like an earlier one, on cuda:{}",
                    quote(name), data.device().index(), device_.index());
    }
    device_ = data.device();
  }
  if (device_.is_cuda()) cuda_for(device_, stream);

  contents_ = std::make_shared<const std::string>(encode(table.take()));
  const auto append = [this](const ConstBuffer& data) {
    const std::size_t start = start_of(data.size_bytes(), size_);
    if (data.count() != 0) pieces_.push_back({start, data});
    size_ = start + data.size_bytes();
  };
  append(*contents_);
  for (const checkpoint::NamedBuffer& buffer : state) append(buffer.data);
}

void Image::download(MutableBytes whole) const {
  if (device_.is_cpu()) return;
  const Cuda& cuda = *load_cuda().cuda;
  const DeviceScope scope(cuda, device_.index());
  for (const auto& [offset, data] : pieces_) {
    if (data.device().is_cuda()) cuda.copy(&whole[offset], data.data(), data.size_bytes(), stream_);
  }
  cuda.synchronize(stream_);
}

void Image::write(MutableBytes part, std::size_t offset) const {
  auto piece = std::prev(std::ranges::upper_bound(pieces_, offset, {}, &Piece::offset));
  for (; !part.empty(); ++piece) {
    const std::size_t next = piece + 1 == pieces_.end() ? SIZE_MAX : piece[1].offset;
    const MutableBytes stretch = slice(part, 0, next - offset);
    const Bytes data = slice(bytes_of(piece->data), offset - piece->offset, stretch.size());
    if (piece->data.device().is_cpu()) copy_bytes(stretch.data(), data);
    std::ranges::fill(stretch.subspan(data.size()), std::byte{});
    part = part.subspan(stretch.size());
    offset += stretch.size();
  }
}

checkpoint::SavedState Image::read(std::uint64_t version, int saved_by, const Storage& storage) {
  checkpoint::SavedState state;
  state.version_ = version;
  state.saved_by_ = saved_by;
  state.memory_ = storage.owner();
  const Bytes bytes = storage.bytes();
  if (bytes.empty()) return state;
  const auto contents =
      WireReader({reinterpret_cast<const char*>(bytes.data()), bytes.size()}).get<std::string>();
  std::size_t offset = encode(contents).size();
  for (WireReader table(contents); !table.done();) {
    auto name = table.get<std::string>();
    const auto type = table.get<DataType>();
    const auto count = table.get<std::size_t>();
    offset = start_of(count * size_of(type), offset);
    state.buffers_.push_back({std::move(name), {bytes.data() + offset, count, type}});
    offset += count * size_of(type);
  }
  return state;
}

void check_destination(std::string_view name, const Buffer& out, Stream stream) {
  check_named_buffer(name, out, 0);
  if (out.device().is_cuda() && out.count() != 0) cuda_for(out.device(), stream);
}

void copy_out(Bytes saved, const Buffer& out, Stream stream) {
  if (out.device().is_cpu() || out.count() == 0) return copy_bytes(bytes_of(out).data(), saved);
  const Cuda& cuda = *load_cuda().cuda;
  const DeviceScope scope(cuda, out.device().index());
  cuda.copy(out.data(), saved.data(), saved.size(), stream);
  cuda.synchronize(stream);
}

}  // namespace collectives::detail

namespace collectives::checkpoint {

ConstBuffer SavedState::at(std::string_view name) const {
  const auto found = std::ranges::find(buffers_, name, &NamedBuffer::name);
  if (found == buffers_.end()) {
    detail::throw_invalid("none of the {} buffers of version {} is called {}", buffers_.size(), version_,
                          detail::quote(name));
  }
  return found->data;
}

void SavedState::copy_to(std::string_view name, Buffer out, Stream stream) const {
  using namespace detail;
  const ConstBuffer saved = at(name);
  check_destination(name, out, stream);
  if (out.type() != saved.type() || out.count() != saved.count()) {
    throw_invalid("{} was saved as {} x {}, and cannot be copied to {} x {}", quote(name),
                  to_string(saved.type()), saved.count(), to_string(out.type()), out.count());
  }
  copy_out(bytes_of(saved), out, stream);
}

}  // namespace collectives::checkpoint

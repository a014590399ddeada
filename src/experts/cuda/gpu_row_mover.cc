// On a GPU every rank is far, this one too. Kernels pack and unpack the rows around each all-to-all.
#include "cuda/gpu.h"
#include "experts/cuda/kernels.h"
#include "experts/row_mover.h"

extern "C" const unsigned char collectives_experts_kernels[];

namespace collectives::detail {
namespace {

/// Device memory that is kept from call to call on one stream, and freed in that stream's order.
class DeviceRoom {
 public:
  std::uint8_t* reserve(const Gpu& gpu, std::size_t bytes, Stream stream) {
    if (!memory_ || bytes > bytes_ || stream != stream_) {
      memory_.reset();
      bytes_ = with_headroom(bytes);
      stream_ = stream;
      memory_ = gpu.own(gpu.cuda().allocate(bytes_, stream, stream));
    }
    return data();
  }
  std::uint8_t* data() const noexcept { return reinterpret_cast<std::uint8_t*>(memory_.get()); }

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t bytes_ = 0;
  Stream stream_;
};

class GpuRowMover final : public RowMover {
 public:
  explicit GpuRowMover(const std::shared_ptr<const Gpu>& gpu) : library(gpu, collectives_experts_kernels) {}

  std::byte* dispatch(Dispatch& plan, const ConstBuffer& tokens, const CallOptions& options) override {
    const Gpu::Scope scope(library.gpu());
    const Route& route = plan.route;
    const Stream stream = dispatch_stream_ = options.stream;
    const std::size_t row_bytes = plan.layout.width * size_of(tokens.type());
    const int* const tokens_sent = upload(tokens_sent_, route.tokens_sent, stream);
    const int* const uses = upload(uses_, route.uses_received, stream);
    const int* const rows_served = upload(rows_served_, route.rows_served, stream);
    upload(places_, route.places, stream);
    std::uint8_t* const outbox = outbox_.reserve(library.gpu(), route.tokens_sent.size() * row_bytes, stream);
    std::uint8_t* const inbox =
        inbox_.reserve(library.gpu(), total_of(route.tokens_from) * row_bytes, stream);
    std::uint8_t* const rows = rows_.reserve(library.gpu(), plan.own_rows() * row_bytes, stream);

    copy(outbox, nullptr, tokens.data(), tokens_sent, route.tokens_sent.size(), row_bytes, stream);
    exchange_rows(plan.group, outbox, route.tokens_to, inbox, route.tokens_from, row_bytes, tokens.device(),
                  options);
    copy(rows, rows_served, inbox, uses, plan.own_rows(), row_bytes, stream);
    return reinterpret_cast<std::byte*>(rows);
  }

  void combine(Dispatch& plan, const ConstBuffer& results, std::span<const char> /*is_in_place*/,
               const float* weights, const Buffer& out, const CallOptions& options) override {
    const Gpu::Scope scope(library.gpu());
    const Route& route = plan.route;
    const Stream stream = options.stream;
    const std::size_t row_bytes = plan.layout.width * size_of(results.type());
    order(dispatch_stream_, stream);
    std::uint8_t* const outbox = outbox_.reserve(library.gpu(), results.size_bytes(), stream);
    std::uint8_t* const inbox = inbox_.reserve(library.gpu(), route.uses_sent.size() * row_bytes, stream);

    copy(outbox, nullptr, results.data(), indices_in(rows_served_), plan.own_rows(), row_bytes, stream);
    exchange_rows(plan.group, outbox, route.choices_from, inbox, route.choices_to, row_bytes,
                  results.device(), options);
    const auto type =
        static_cast<kernels::RowType>(static_cast<int>(out.type()) - static_cast<int>(DataType::float16));
    if (out.count() != 0)
      sum_rows(for_rows(out.count() / plan.layout.width, stream), out.data(), inbox, indices_in(places_),
               weights, plan.layout.top_k, plan.layout.width, type);
    order(stream, dispatch_stream_);
  }

  KernelLibrary library;
  COLLECTIVES_IMPORT_KERNEL(copy_rows);
  COLLECTIVES_IMPORT_KERNEL(sum_rows);

 private:
  static Launch for_rows(std::size_t rows, Stream stream) {
    return {stream, dim3(static_cast<unsigned>(rows)), kernels::row_threads};
  }
  static const int* indices_in(const DeviceRoom& room) { return reinterpret_cast<const int*>(room.data()); }

  /// A combine reads what belongs to the dispatch's stream.
  void order(Stream earlier, Stream later) const {
    if (earlier == later) return;
    library.gpu().cuda().record(mark_, earlier);
    library.gpu().cuda().order_after(mark_, later);
  }

  const int* upload(DeviceRoom& room, std::span<const int> indices, Stream stream) const {
    std::uint8_t* const to = room.reserve(library.gpu(), indices.size_bytes(), stream);
    if (!indices.empty()) library.gpu().cuda().copy(to, indices.data(), indices.size_bytes(), stream);
    return indices_in(room);
  }

  void copy(std::uint8_t* to, const int* to_rows, const void* from, const int* from_rows, std::size_t rows,
            std::size_t row_bytes, Stream stream) const {
    if (rows != 0)
      copy_rows(for_rows(rows, stream), to, to_rows, static_cast<const std::uint8_t*>(from), from_rows,
                row_bytes);
  }

  Stream dispatch_stream_;
  Event mark_ = library.gpu().own(library.gpu().cuda().make_event(false));
  // As in the Route.
  DeviceRoom tokens_sent_, uses_, rows_served_, places_;
  DeviceRoom outbox_, inbox_, rows_;
};

}  // namespace

std::unique_ptr<RowMover> make_gpu_row_mover(int index) {
  const auto gpu = std::make_shared<const Gpu>(index);
  const Gpu::Scope scope(*gpu);
  return std::make_unique<GpuRowMover>(gpu);
}

}  // namespace collectives::detail

// An MPI library as a contender. It is built once for each.
#include <mpi.h>

#include <exception>

#include "base/errors.h"
#include "contenders/loop.h"

namespace collectives::bench {
namespace {

// MPI's default error handler ends the job, so there are no return codes to check.
class Mpi final : public Contender {
 public:
  Mpi() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }
  ~Mpi() override {
    // It waits for the other ranks, which may never come after a failure.
    if (std::uncaught_exceptions() == 0) MPI_Finalize();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void barrier() override { MPI_Barrier(MPI_COMM_WORLD); }
  void maximum(std::span<double> values) override {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, MPI_MAX,
                  MPI_COMM_WORLD);
  }

  /// Sums float32. The loop's check refuses any other case that gets here.
  void run(const Case& call, const Arguments& arguments) override {
    const void* in = call.in_place ? MPI_IN_PLACE : arguments.in.data();
    void* out = arguments.out.data();
    const auto count = static_cast<int>(call.count);
    switch (call.collective) {
      case Collective::all_reduce:
        MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
      case Collective::reduce_scatter:
        MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
      case Collective::broadcast:
        MPI_Bcast(out, count, MPI_FLOAT, call.root, MPI_COMM_WORLD);
        break;
      case Collective::all_gather:
        MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
        break;
      case Collective::all_to_all:
        MPI_Alltoall(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
        break;
      case Collective::barrier:
        barrier();
        break;
      case Collective::round_trip:
        if (rank_ % 2 == 0) MPI_Send(in, count, MPI_FLOAT, rank_ ^ 1, 0, MPI_COMM_WORLD);
        MPI_Recv(out, count, MPI_FLOAT, rank_ ^ 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank_ % 2 == 1) MPI_Send(in, count, MPI_FLOAT, rank_ ^ 1, 0, MPI_COMM_WORLD);
        break;
      default:
        detail::throw_invalid("{} is not compared with MPI", to_string(call.collective));
    }
  }

 private:
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives::bench;
  return contender_main(argc, argv, [] { return std::make_unique<Mpi>(); });
}

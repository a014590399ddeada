// Collectives, transfers and their works.
#include "c_api/boundary.h"

namespace collectives::detail {
namespace {

/// Runs `now` with the group and the options, or `later` if those ask for a work.
template <class Now, class Later>
int call_now_or_later(collectives_group* group, const collectives_call_options* options, const Now& now,
                      const Later& later) {
  return status_of([&] {
    collectives_work** const work = options != nullptr ? options->work : nullptr;
    if (work == nullptr) return now(required(group, "group").coordinator, from_c(options));
    *work = nullptr;
    auto handle = std::make_unique<collectives_work>();
    handle->work = later(required(group, "group").coordinator, from_c(options));
    *work = handle.release();
  });
}

/// `call` takes a Communicator or a Nonblocking.
template <class Call>
int call_collective(collectives_group* group, const collectives_call_options* options, const Call& call) {
  return call_now_or_later(group, options, call, [&](Communicator& blocking, const CallOptions& with) {
    return call(blocking.nonblocking(), with);
  });
}

Work refuse_work(Communicator& /*group*/, const CallOptions& /*options*/) {
  throw_invalid("the options ask for a work, but this call always waits");
}

/// Empty for NULL.
std::span<const std::size_t> counts_from_c(const std::size_t* counts, const collectives_group* group) {
  return {counts, counts != nullptr ? group->coordinator.ranks().size() : 0};
}

}  // namespace
}  // namespace collectives::detail

using collectives::CallOptions;
using collectives::Communicator;
using collectives::ReduceOp;
using collectives::Transfer;
using collectives::detail::call_collective;
using collectives::detail::call_now_or_later;
using collectives::detail::counts_from_c;
using collectives::detail::from_c;
using collectives::detail::refuse_work;
using collectives::detail::required;

int collectives_all_reduce(collectives_group* group, collectives_buffer in, collectives_buffer out, int op,
                           const collectives_call_options* options) {
  return call_collective(group, options, [&](auto&& on, const CallOptions& with) {
    return on.all_reduce(from_c(in), from_c(out), static_cast<ReduceOp>(op), with);
  });
}

int collectives_reduce(collectives_group* group, collectives_buffer in, collectives_buffer out, int root,
                       int op, const collectives_call_options* options) {
  return call_collective(group, options, [&](auto&& on, const CallOptions& with) {
    return on.reduce(from_c(in), from_c(out), root, static_cast<ReduceOp>(op), with);
  });
}

int collectives_reduce_scatter(collectives_group* group, collectives_buffer in, const size_t* in_counts,
                               collectives_buffer out, int op, const collectives_call_options* options) {
  return call_collective(group, options, [&](auto&& on, const CallOptions& with) {
    if (in_counts == nullptr)
      return on.reduce_scatter(from_c(in), from_c(out), static_cast<ReduceOp>(op), with);
    return on.reduce_scatter_v(from_c(in), counts_from_c(in_counts, group), from_c(out),
                               static_cast<ReduceOp>(op), with);
  });
}

int collectives_broadcast(collectives_group* group, collectives_buffer data, int root,
                          const collectives_call_options* options) {
  return call_collective(group, options, [&](auto&& on, const CallOptions& with) {
    return on.broadcast(from_c(data), root, with);
  });
}

int collectives_all_gather(collectives_group* group, collectives_buffer in, collectives_buffer out,
                           const size_t* out_counts, const collectives_call_options* options) {
  return call_collective(group, options, [&](auto&& on, const CallOptions& with) {
    if (out_counts == nullptr) return on.all_gather(from_c(in), from_c(out), with);
    return on.all_gather_v(from_c(in), from_c(out), counts_from_c(out_counts, group), with);
  });
}

int collectives_gather(collectives_group* group, collectives_buffer in, collectives_buffer out, int root,
                       const collectives_call_options* options) {
  return call_collective(group, options, [&](auto&& on, const CallOptions& with) {
    return on.gather(from_c(in), from_c(out), root, with);
  });
}

int collectives_scatter(collectives_group* group, collectives_buffer in, collectives_buffer out, int root,
                        const collectives_call_options* options) {
  return call_collective(group, options, [&](auto&& on, const CallOptions& with) {
    return on.scatter(from_c(in), from_c(out), root, with);
  });
}

int collectives_all_to_all(collectives_group* group, collectives_buffer in, const size_t* in_counts,
                           collectives_buffer out, const size_t* out_counts,
                           const collectives_call_options* options) {
  return call_collective(group, options, [&](auto&& on, const CallOptions& with) {
    if (in_counts == nullptr && out_counts == nullptr) return on.all_to_all(from_c(in), from_c(out), with);
    return on.all_to_all_v(from_c(in), counts_from_c(in_counts, group), from_c(out),
                           counts_from_c(out_counts, group), with);
  });
}

int collectives_barrier(collectives_group* group, const collectives_call_options* options) {
  return call_collective(group, options,
                         [&](auto&& on, const CallOptions& with) { return on.barrier(with); });
}

int collectives_send(collectives_group* group, collectives_buffer data, int peer, int tag,
                     const collectives_call_options* options) {
  return call_now_or_later(
      group, options,
      [&](Communicator& on, const CallOptions& with) { on.send(from_c(data), peer, tag, with); },
      [&](Communicator& on, const CallOptions& with) { return on.isend(from_c(data), peer, tag, with); });
}

int collectives_recv(collectives_group* group, collectives_buffer data, int peer, int tag,
                     const collectives_call_options* options) {
  return call_now_or_later(
      group, options,
      [&](Communicator& on, const CallOptions& with) { on.recv(from_c(data), peer, tag, with); },
      [&](Communicator& on, const CallOptions& with) { return on.irecv(from_c(data), peer, tag, with); });
}

int collectives_recv_any(collectives_group* group, collectives_buffer data, int* sender, int tag,
                         const collectives_call_options* options) {
  const auto now = [&](Communicator& on, const CallOptions& with) {
    int& result = required(sender, "sender");
    result = on.recv_any(from_c(data), tag, with);
  };
  return call_now_or_later(group, options, now, [&](Communicator& on, const CallOptions& with) {
    return on.irecv_any(from_c(data), required(sender, "sender"), tag, with);
  });
}

int collectives_exchange(collectives_group* group, const collectives_transfer* transfers, size_t count,
                         const collectives_call_options* options) {
  const auto now = [&](Communicator& on, const CallOptions& with) {
    std::vector<Transfer> all;
    for (const auto& [buffer, is_send, peer, tag] :
         collectives::detail::required_span(transfers, count, "transfers"))
      all.push_back(is_send != 0 ? Transfer::send(from_c(buffer), peer, tag)
                                 : Transfer::recv(from_c(buffer), peer, tag));
    on.exchange(all, with);
  };
  return call_now_or_later(group, options, now, refuse_work);
}

int collectives_synchronize(collectives_group* group, const collectives_call_options* options) {
  return call_now_or_later(
      group, options, [](Communicator& on, const CallOptions& with) { on.synchronize(with); }, refuse_work);
}

int collectives_work_wait(collectives_work* work) {
  return collectives::detail::status_of([&] { required(work, "work").work.wait(); });
}

int collectives_work_test(collectives_work* work, int* has_finished) {
  return collectives::detail::status_of([&] {
    required(has_finished, "has_finished") = 1;  // as it has if this throws its error
    *has_finished = static_cast<int>(required(work, "work").work.test());
  });
}

void collectives_work_free(collectives_work* work) { delete work; }

#include "operations.h"

#include <ATen/ATen.h>
#include <collectives/error.h>

#include <algorithm>
#include <numeric>

#include "errors.h"
#include "sparse.h"

namespace collectives::pytorch::operations {
namespace {

using Counts = std::vector<std::size_t>;

/// Checks the tensors too.
at::ScalarType type_of(at::TensorList tensors, at::TensorList others = {}) {
  require(!tensors.empty(), "the list of tensors is empty");
  const at::ScalarType scalar = tensors[0].scalar_type();
  check_tensors(tensors, scalar);
  check_tensors(others, scalar);
  return scalar;
}

void check_length(const char* what, std::size_t length, std::size_t wanted) {
  require(length == wanted, what, " has ", length, " entries, but must have ", wanted);
}

void check_elements(const char* what, at::TensorList tensors, std::int64_t wanted) {
  for (const at::Tensor& tensor : tensors) {
    require(tensor.numel() == wanted, what, " has ", tensor.numel(), " elements, but must have ", wanted);
  }
}

int checked_index(const char* what, std::int64_t index, std::size_t size) {
  require(index >= 0 && index < static_cast<std::int64_t>(size), what, " is ", index,
          ", but must be from 0 to ", size - 1);
  return static_cast<int>(index);
}

/// The list that only the root passes, with a tensor like `mine` for each rank.
Tensors list_at_root(const char* what, Place place, int root, const std::vector<Tensors>& lists,
                     const at::Tensor& mine) {
  if (place.rank != root) return {};
  check_length("the list of lists", lists.size(), 1);
  check_length(what, lists[0].size(), place.size);
  check_elements("a tensor of the root's list", lists[0], mine.numel());
  return lists[0];
}

bool all_equal(const Counts& counts) {
  return std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end();
}

std::ptrdiff_t start_of(const Counts& counts, int rank) {
  return static_cast<std::ptrdiff_t>(std::accumulate(counts.begin(), counts.begin() + rank, std::size_t{0}));
}

Call in_turn(std::vector<Call> calls) {
  if (calls.size() == 1) return std::move(calls[0]);
  return [calls = std::move(calls)](Communicator& group, const CallOptions& options) {
    for (const Call& call : calls) call(group, options);
  };
}

Call copying(at::Tensor from, Tensors to) {
  return [from = std::move(from), to = std::move(to)](Communicator&, const CallOptions&) {
    for (const at::Tensor& tensor : to) {
      if (!tensor.is_same(from)) tensor.copy_(from.reshape(tensor.sizes()));
    }
  };
}

void fold(const at::Tensor& total, const at::Tensor& more, ReduceOp op) {
  switch (op) {
    case ReduceOp::sum:
    case ReduceOp::avg:
      total.add_(more);
      return;
    case ReduceOp::product:
      total.mul_(more);
      return;
    case ReduceOp::min:
      total.copy_(at::minimum(total, more));
      return;
    case ReduceOp::max:
      total.copy_(at::maximum(total, more));
      return;
    case ReduceOp::bit_and:
      total.bitwise_and_(more);
      return;
    case ReduceOp::bit_or:
      total.bitwise_or_(more);
      return;
    case ReduceOp::bit_xor:
      total.bitwise_xor_(more);
      return;
  }
}

Call reducing(Tensors tensors, const Reduction& reduction) {
  return [tensors = std::move(tensors), reduction](Communicator& group, const CallOptions& options) {
    const Packed data = Packed::input(tensors, reduction);
    group.all_reduce(data.buffer(), reduction.op, options);
    data.unpack();
  };
}

Call gathering(Tensors outputs, Tensors inputs, const Wire& wire, Counts counts) {
  return [outputs = std::move(outputs), inputs = std::move(inputs), wire, counts = std::move(counts)](
             Communicator& group, const CallOptions& options) {
    Packed in = Packed::input(inputs, wire);
    const Packed out = Packed::output(outputs, wire);
    in.keep_apart(out, -start_of(counts, group.rank()));
    if (all_equal(counts)) {
      group.all_gather(in.buffer(), out.buffer(), options);
    } else {
      group.all_gather_v(in.buffer(), out.buffer(), counts, options);
    }
    out.unpack();
  };
}

/// `outputs` has, rank after rank, one tensor for each input.
Call gathering_lists(Place place, Tensors outputs, const Tensors& inputs) {
  const Wire wire = wire_of(type_of(inputs, outputs));
  check_length("the list of outputs", outputs.size(), place.size * inputs.size());
  Counts counts(place.size);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    counts[index / inputs.size()] += wire.count_of(outputs[index]);
  }
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    check_elements("this rank's own output", outputs[place.rank * inputs.size() + index],
                   inputs[index].numel());
  }
  return gathering(std::move(outputs), inputs, wire, std::move(counts));
}

Call gathering_at(int to, Tensors list, const Tensors& inputs, const Wire& wire) {
  return [list = std::move(list), inputs, wire, to](Communicator& group, const CallOptions& options) {
    Packed in = Packed::input(inputs, wire);
    const Packed out = Packed::output(list, wire);
    in.keep_apart(out, -static_cast<std::ptrdiff_t>(to * in.buffer().count()));
    group.gather(in.buffer(), out.buffer(), to, options);
    out.unpack();
  };
}

Call scattering_reduced(at::Tensor output, Tensors inputs, const Reduction& reduction, Counts counts) {
  return [output = std::move(output), inputs = std::move(inputs), reduction, counts = std::move(counts)](
             Communicator& group, const CallOptions& options) {
    Packed in = Packed::input(inputs, reduction);
    const Packed out = Packed::output(output, reduction.wire);
    in.keep_apart(out, start_of(counts, group.rank()));
    if (all_equal(counts)) {
      group.reduce_scatter(in.buffer(), out.buffer(), reduction.op, options);
    } else {
      group.reduce_scatter_v(in.buffer(), counts, out.buffer(), reduction.op, options);
    }
    out.unpack();
  };
}

/// Always with counts: a rank whose own blocks are equal cannot tell whether the others' are.
Call exchanging(Tensors outputs, Counts out_counts, Tensors inputs, Counts in_counts, const Wire& wire) {
  return [outputs = std::move(outputs), out_counts = std::move(out_counts), inputs = std::move(inputs),
          in_counts = std::move(in_counts), wire](Communicator& group, const CallOptions& options) {
    Packed in = Packed::input(inputs, wire);
    const Packed out = Packed::output(outputs, wire);
    in.keep_apart(out);
    group.all_to_all_v(in.buffer(), in_counts, out.buffer(), out_counts, options);
    out.unpack();
  };
}

Counts counts_of_rows(const char* what, Place place, const at::Tensor& tensor, at::IntArrayRef splits,
                      const Wire& wire) {
  const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  const std::size_t row = rows == 0 ? 0 : wire.count_of(tensor) / rows;
  if (splits.empty()) {
    require(rows % place.size == 0, what, " has ", rows, " rows, which ", place.size,
            " ranks cannot share equally; pass split sizes");
    Counts equal(place.size, rows / place.size * row);
    return equal;
  }
  check_length("a list of split sizes", splits.size(), place.size);
  const bool in_range =
      std::ranges::all_of(splits, [&](std::int64_t one) { return one >= 0 && one <= rows; });
  require(in_range && std::accumulate(splits.begin(), splits.end(), std::int64_t{0}) == rows, what,
          " is split into ", splits, ", but the sizes must be 0 or more and add up to its ", rows, " rows");
  Counts counts;
  for (const std::int64_t split : splits) counts.push_back(split * row);
  return counts;
}

}  // namespace

const at::Tensor& only(const Tensors& tensors) {
  check_length("the list of tensors", tensors.size(), 1);
  return tensors[0];
}

Call broadcast(Place place, const Tensors& tensors, std::int64_t root, std::int64_t root_tensor) {
  const Wire wire = wire_of(type_of(tensors));
  const at::Tensor& tensor = tensors[checked_index("the root tensor", root_tensor, tensors.size())];
  check_elements("a tensor", tensors, tensor.numel());
  Call call = [tensor, wire, from = checked_index("the root", root, place.size)](Communicator& group,
                                                                                 const CallOptions& options) {
    const bool sends = group.rank() == from;
    const Packed data = sends ? Packed::input(tensor, wire) : Packed::output(tensor, wire);
    group.broadcast(data.buffer(), from, options);
    if (!sends) data.unpack();
  };
  return tensors.size() == 1 ? std::move(call) : in_turn({std::move(call), copying(tensor, tensors)});
}

Call all_reduce(const Tensors& tensors, const c10d::ReduceOp& op) {
  if (!tensors.empty() && tensors[0].is_sparse()) return all_reduce_sparse(tensors, op);
  const Reduction reduction = reduction_of(type_of(tensors), op);
  if (tensors.size() == 1) return reducing(tensors, reduction);
  check_elements("a tensor", tensors, tensors[0].numel());
  const Call fold_all = [tensors, reduction](Communicator&, const CallOptions&) {
    for (const at::Tensor& more : at::TensorList(tensors).slice(1)) {
      fold(tensors[0], more.reshape(tensors[0].sizes()), reduction.op);
    }
  };
  return in_turn({fold_all, reducing({tensors[0]}, reduction), copying(tensors[0], tensors)});
}

Call all_reduce_each(const Tensors& tensors, const c10d::ReduceOp& op) {
  // Small neighbours of one type share a call. Copying a large tensor would cost more than a call does.
  constexpr std::size_t small_bytes = 16 << 10;
  require(!tensors.empty(), "the list of tensors is empty");
  for (const at::Tensor& tensor : tensors) type_of(tensor);
  std::vector<Call> calls;
  for (auto first = tensors.begin(); first != tensors.end();) {
    const auto joins = [&](const at::Tensor& tensor) {
      return tensor.scalar_type() == first->scalar_type() && tensor.nbytes() <= small_bytes;
    };
    const auto end = std::max(first + 1, std::find_if_not(first, tensors.end(), joins));
    calls.push_back(reducing({first, end}, reduction_of(first->scalar_type(), op)));
    first = end;
  }
  return in_turn(std::move(calls));
}

Call reduce(Place place, const Tensors& tensors, std::int64_t root, const c10d::ReduceOp& op) {
  return [tensor = only(tensors), reduction = reduction_of(type_of(tensors), op),
          to = checked_index("the root", root, place.size)](Communicator& group, const CallOptions& options) {
    const Packed data = Packed::input(tensor, reduction);
    group.reduce(data.buffer(), data.buffer(), to, reduction.op, options);
    if (group.rank() == to) data.unpack();
  };
}

Call all_gather(Place place, const std::vector<Tensors>& outputs, const Tensors& inputs) {
  const at::ScalarType scalar = type_of(inputs);
  check_length("the list of lists", outputs.size(), inputs.size());
  std::vector<Call> calls = {gathering_lists(place, outputs[0], inputs)};
  for (const Tensors& list : std::span(outputs).subspan(1)) {
    check_length("a list of outputs", list.size(), outputs[0].size());
    check_tensors(list, scalar);
    for (std::size_t index = 0; index < list.size(); ++index) {
      check_elements("an output", list[index], outputs[0][index].numel());
      calls.push_back(copying(outputs[0][index], {list[index]}));
    }
  }
  return in_turn(std::move(calls));
}

Call all_gather_by_rank(Place place, const std::vector<Tensors>& outputs, const Tensors& inputs) {
  check_length("the list of lists", outputs.size(), place.size);
  Tensors all;
  for (const Tensors& list : outputs) {
    check_length("a list of outputs", list.size(), inputs.size());
    all.insert(all.end(), list.begin(), list.end());
  }
  return gathering_lists(place, std::move(all), inputs);
}

Call all_gather_each(Place place, const Tensors& outputs, const Tensors& inputs) {
  check_length("the list of outputs", outputs.size(), inputs.size());
  std::vector<Call> calls;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& input = inputs[index];
    const Wire wire = wire_of(type_of(input, outputs[index]));
    check_elements("the output", outputs[index], input.numel() * place.size);
    calls.push_back(gathering({outputs[index]}, {input}, wire, Counts(place.size, wire.count_of(input))));
  }
  return in_turn(std::move(calls));
}

Call gather(Place place, const std::vector<Tensors>& outputs, const Tensors& inputs, std::int64_t root) {
  const int to = checked_index("the root", root, place.size);
  Tensors list = list_at_root("gather_list", place, to, outputs, only(inputs));
  const Wire wire = wire_of(type_of(inputs, list));
  return gathering_at(to, std::move(list), inputs, wire);
}

Call gather_single(Place place, const at::Tensor& output, const at::Tensor& input, std::int64_t root) {
  const int to = checked_index("the root", root, place.size);
  Tensors list = place.rank == to ? Tensors{output} : Tensors();
  const Wire wire = wire_of(type_of(input, list));
  check_elements("the output", list, input.numel() * place.size);
  return gathering_at(to, std::move(list), {input}, wire);
}

Call scatter(Place place, const Tensors& outputs, const std::vector<Tensors>& inputs, std::int64_t root) {
  const int from = checked_index("the root", root, place.size);
  Tensors list = list_at_root("scatter_list", place, from, inputs, only(outputs));
  const Wire wire = wire_of(type_of(outputs, list));
  return [list = std::move(list), outputs, wire, from](Communicator& group, const CallOptions& options) {
    Packed in = Packed::input(list, wire);
    const Packed out = Packed::output(outputs, wire);
    in.keep_apart(out, from * out.buffer().count());
    group.scatter(in.buffer(), out.buffer(), from, options);
    out.unpack();
  };
}

Call reduce_scatter(Place place, const Tensors& outputs, const std::vector<Tensors>& inputs,
                    const c10d::ReduceOp& op) {
  check_length("the list of lists", inputs.size(), outputs.size());
  std::vector<Call> calls;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const Tensors& list = inputs[index];
    const Reduction reduction = reduction_of(type_of(outputs[index], list), op);
    check_length("the list of inputs", list.size(), place.size);
    check_elements("the output", outputs[index], list[place.rank].numel());
    calls.push_back(scattering_reduced(outputs[index], list, reduction, reduction.wire.counts_of(list)));
  }
  return in_turn(std::move(calls));
}

Call reduce_scatter_each(Place place, const Tensors& outputs, const Tensors& inputs,
                         const c10d::ReduceOp& op) {
  check_length("the list of inputs", inputs.size(), outputs.size());
  std::vector<Call> calls;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const at::Tensor& output = outputs[index];
    const Reduction reduction = reduction_of(type_of(output, inputs[index]), op);
    check_elements("the input", inputs[index], output.numel() * place.size);
    calls.push_back(scattering_reduced(output, {inputs[index]}, reduction,
                                       Counts(place.size, reduction.wire.count_of(output))));
  }
  return in_turn(std::move(calls));
}

Call all_to_all(Place place, const Tensors& outputs, const Tensors& inputs) {
  check_length("the list of inputs", inputs.size(), place.size);
  check_length("the list of outputs", outputs.size(), place.size);
  const Wire wire = wire_of(type_of(inputs, outputs));
  return exchanging(outputs, wire.counts_of(outputs), inputs, wire.counts_of(inputs), wire);
}

Call all_to_all_rows(Place place, const at::Tensor& output, const at::Tensor& input,
                     at::IntArrayRef output_splits, at::IntArrayRef input_splits) {
  const Wire wire = wire_of(type_of(input, output));
  return exchanging({output}, counts_of_rows("the output", place, output, output_splits, wire), {input},
                    counts_of_rows("the input", place, input, input_splits, wire), wire);
}

Call barrier() {
  return [](Communicator& group, const CallOptions& options) { group.barrier(options); };
}

Call refused() {
  return [](Communicator& group, const CallOptions& options) {
    try {
      group.broadcast({}, -1, options);
    } catch (const Error&) {
      // The caller already has its error.
    }
  };
}

}  // namespace collectives::pytorch::operations

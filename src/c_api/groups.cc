// Making groups, and asking about them.
#include "c_api/boundary.h"

namespace {

using collectives::GroupCoordinator;
using collectives::detail::from_c;
using collectives::detail::required;
using collectives::detail::required_span;
using collectives::detail::status_of;

template <class Make>
int make_group(collectives_group** result, std::string_view name, const Make& make) {
  return status_of([&] {
    required(result, name) = nullptr;
    if (const std::optional<GroupCoordinator> made = make()) *result = new collectives_group{*made};
  });
}

GroupCoordinator& parent_of(collectives_group* group) { return required(group, "group").coordinator; }

}  // namespace

int collectives_init(const collectives_group_options* options, collectives_group** world) {
  return make_group(world, "world", [&] { return collectives::init(from_c(options)); });
}

int collectives_init_at(int rank, int size, const char* address, const collectives_group_options* options,
                        collectives_group** world) {
  return make_group(world, "world", [&] {
    return collectives::init(rank, size, &required(address, "address"), from_c(options));
  });
}

void collectives_group_free(collectives_group* group) { delete group; }

int collectives_rank(const collectives_group* group) {
  return group != nullptr ? group->coordinator.rank() : -1;
}
int collectives_size(const collectives_group* group) {
  return group != nullptr ? group->coordinator.size() : -1;
}

int collectives_is_newcomer(const collectives_group* group) {
  return group != nullptr ? static_cast<int>(group->coordinator.is_newcomer()) : -1;
}

const int* collectives_ranks(const collectives_group* group) {
  return group != nullptr ? group->coordinator.ranks().data() : nullptr;
}

int collectives_split_group(collectives_group* group, const int* ranks, const size_t* sizes, size_t lists,
                            const collectives_group_options* options, collectives_group** child) {
  return make_group(child, "child", [&] {
    std::vector<std::vector<int>> split;
    for (const std::size_t size : required_span(sizes, lists, "sizes")) {
      const std::span list = required_span(ranks, size, "ranks");
      split.emplace_back(list.begin(), list.end());
      ranks += size;
    }
    return parent_of(group).split_group(split, from_c(options));
  });
}

int collectives_new_group(collectives_group* group, const int* ranks, size_t size, const char* key,
                          const collectives_group_options* options, collectives_group** child) {
  return make_group(child, "child", [&] {
    const std::span list = required_span(ranks, size, "ranks");
    return parent_of(group).new_group({list.begin(), list.end()}, &required(key, "key"), from_c(options));
  });
}

int collectives_shrink(collectives_group* group, collectives_group** next) {
  return make_group(next, "next", [&] { return parent_of(group).shrink(); });
}

int collectives_repair(collectives_group* group, collectives_group** next) {
  return make_group(next, "next", [&] { return parent_of(group).repair(); });
}

int collectives_grow(collectives_group* group, collectives_group** next) {
  return make_group(next, "next", [&] { return parent_of(group).grow(); });
}

int collectives_abort(collectives_group* group, const char* reason) {
  return status_of([&] { parent_of(group).abort(reason != nullptr ? reason : ""); });
}

#include "job_store.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "interpreter.h"

namespace collectives::pytorch {
namespace {

std::string text_from(const std::vector<std::uint8_t>& bytes) { return {bytes.begin(), bytes.end()}; }
std::vector<std::uint8_t> bytes_from(const std::string& text) { return {text.begin(), text.end()}; }

template <class Request>
auto ask_store(const Request& request) {
  try {
    return request();
  } catch (const Error& error) {
    C10_THROW_ERROR(DistStoreError, error.what());
  }
}

}  // namespace

c10::intrusive_ptr<TorchBackend> JobStore::take_backend_from(const c10::intrusive_ptr<c10d::Store>& store) {
  auto* const prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  auto* const ours =
      dynamic_cast<JobStore*>((prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store).get());
  return ours != nullptr ? std::exchange(ours->backend_, {}) : c10::intrusive_ptr<TorchBackend>();
}

c10::intrusive_ptr<c10d::Store> JobStore::clone() {
  auto copy = c10::make_intrusive<JobStore>(keys_);
  copy->setTimeout(timeout_);
  return copy;
}

void JobStore::set(const std::string& key, const std::vector<std::uint8_t>& value) {
  ask_store([&] { keys_.set(key, text_from(value)); });
}

// As in PyTorch's stores, an empty `expected` also fits a key that does not exist.
std::vector<std::uint8_t> JobStore::compareSet(const std::string& key,
                                               const std::vector<std::uint8_t>& expected,
                                               const std::vector<std::uint8_t>& value) {
  return ask_store([&] {
    if (expected.empty() && !keys_.compare_and_set(key, std::nullopt, text_from(value))) return value;
    const auto before = keys_.compare_and_set(key, text_from(expected), text_from(value));
    return !before ? expected : *before == text_from(expected) ? value : bytes_from(*before);
  });
}

std::vector<std::uint8_t> JobStore::get(const std::string& key) {
  return bytes_from(await_key(key, timeout_));
}

std::int64_t JobStore::add(const std::string& key, std::int64_t amount) {
  return ask_store([&] {
    for (std::optional<std::string> seen;;) {
      const std::int64_t total = std::stoll(seen.value_or("0")) + amount;
      std::optional<std::string> before = keys_.compare_and_set(key, seen, std::to_string(total));
      if (before == seen) return total;
      seen = std::move(before);
    }
  });
}

bool JobStore::deleteKey(const std::string& key) {
  return ask_store([&] { return keys_.erase(key); });
}

bool JobStore::check(const std::vector<std::string>& keys) {
  return ask_store([&] {
    return std::ranges::all_of(keys,
                               [this](const std::string& key) { return keys_.get(key, {}).has_value(); });
  });
}

std::int64_t JobStore::getNumKeys() {
  C10_THROW_ERROR(NotImplementedError, "the store of a collectives job does not count its keys");
}

void JobStore::wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& timeout) {
  for (const std::string& key : keys) await_key(key, timeout);
}

std::string JobStore::await_key(const std::string& key, std::chrono::milliseconds timeout) {
  const auto value = std::make_shared<std::optional<std::string>>();
  ask_store([&] {
    run_interruptibly(
        [value, keys = keys_, key, timeout]() mutable { *value = keys.get(key, library_timeout(timeout)); });
  });
  if (!*value)
    C10_THROW_ERROR(DistStoreError, c10::str("wait timeout after ", timeout.count(), "ms, keys: ", key));
  return **value;
}

}  // namespace collectives::pytorch

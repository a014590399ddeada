#pragma once

#include <pthread.h>

namespace collectives::pytorch {

/// An object that is never destroyed. A forked child gets a new one, since it lacks the parent's threads, and
/// one of those may have held a lock.
template <class Object>
Object& per_process() {
  static Object* instance = nullptr;
  [[maybe_unused]] static const int once = [] {
    const auto renew = [] { instance = new Object; };
    renew();
    return ::pthread_atfork(nullptr, nullptr, renew);
  }();
  return *instance;
}

}  // namespace collectives::pytorch

#pragma once

#include <array>
#include <memory>
#include <string_view>

struct ssl_ctx_st;

namespace collectives::detail {

/// HMAC-SHA256. It tells nothing of the secret, or of the key for another purpose.
std::array<unsigned char, 32> derive_key(std::string_view secret, std::string_view purpose);

/// TLS 1.3 with a pre-shared key, derived from a secret that never travels. Both ends prove that they have
/// it, and an ephemeral key exchange keeps recorded traffic safe if it leaks later. There are no
/// certificates.
class TlsKey {
 public:
  explicit TlsKey(std::string_view secret);

  ssl_ctx_st* context() const noexcept { return context_.get(); }

 private:
  std::shared_ptr<ssl_ctx_st> context_;
};

}  // namespace collectives::detail

#include "net/tls.h"

#include <openssl/evp.h>
#include <openssl/ssl.h>

#include <array>

#include "base/errors.h"

namespace collectives::detail {
namespace {

using Key = std::array<unsigned char, 32>;

constexpr std::string_view psk_identity = "collectives";
constexpr const char* cipher_name = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> cipher_id = {0x13, 0x01};

/// It is never freed, and no configuration file of the application's changes it. The library's threads may
/// still use it while the process exits.
OSSL_LIB_CTX* own_library() {
  static OSSL_LIB_CTX* const library = [] {
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
    return OSSL_LIB_CTX_new();
  }();
  return library;
}

int make_session(SSL* ssl, SSL_SESSION** session) {
  const auto& key = *static_cast<const Key*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)));
  std::unique_ptr<SSL_SESSION, decltype(&SSL_SESSION_free)> made(SSL_SESSION_new(), SSL_SESSION_free);
  if (!made || SSL_SESSION_set1_master_key(made.get(), key.data(), key.size()) != 1 ||
      SSL_SESSION_set_cipher(made.get(), SSL_CIPHER_find(ssl, cipher_id.data())) != 1 ||
      SSL_SESSION_set_protocol_version(made.get(), TLS1_3_VERSION) != 1) {
    return 0;
  }
  *session = made.release();
  return 1;
}

int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, std::size_t* length,
              SSL_SESSION** session) {
  *identity = reinterpret_cast<const unsigned char*>(psk_identity.data());
  *length = psk_identity.size();
  return make_session(ssl, session);
}

int find_key(SSL* ssl, const unsigned char* identity, std::size_t length, SSL_SESSION** session) {
  if (std::string_view(reinterpret_cast<const char*>(identity), length) != psk_identity) return 0;
  return make_session(ssl, session);
}

}  // namespace

Key derive_key(std::string_view secret, std::string_view purpose) {
  Key key{};
  if (EVP_Q_mac(own_library(), "HMAC", nullptr, "SHA256", nullptr, purpose.data(), purpose.size(),
                reinterpret_cast<const unsigned char*>(secret.data()), secret.size(), key.data(), key.size(),
                nullptr) == nullptr) {
    throw_error(ErrorCode::system, "OpenSSL offers no HMAC with SHA-256");
  }
  return key;
}

TlsKey::TlsKey(std::string_view secret) {
  const auto key = std::make_shared<Key>(derive_key(secret, psk_identity));
  context_.reset(SSL_CTX_new_ex(own_library(), nullptr, TLS_method()), [key](SSL_CTX* context) {
    SSL_CTX_free(context);
    OPENSSL_cleanse(key->data(), key->size());
  });
  SSL_CTX* const context = context_.get();
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, cipher_name) != 1 ||
      SSL_CTX_set1_groups_list(context, "X25519") != 1) {
    throw_error(ErrorCode::system, "OpenSSL offers no TLS 1.3 with {} and X25519", cipher_name);
  }
  SSL_CTX_set_app_data(context, key.get());
  SSL_CTX_set_psk_use_session_callback(context, offer_key);
  SSL_CTX_set_psk_find_session_callback(context, find_key);
  // Nothing is trusted, so a server that shows a certificate in place of the key is refused.
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
}

}  // namespace collectives::detail

// What the machine itself takes to move a call's bytes between two ranks. COMPARE_LIMIT names the way. The
// library only brings the ranks together.
#include <collectives/init.h>
#include <openssl/evp.h>

#include <map>

#include "base/config.h"
#include "base/errors.h"
#include "base/sizes.h"
#include "base/text.h"
#include "contenders/loop.h"
#include "net/socket.h"

namespace collectives::bench {
namespace {

class Limit : public Contender {
 public:
  int rank() const override { return world_.rank(); }
  int size() const override { return world_.size(); }
  void barrier() override { world_.barrier(); }
  void maximum(std::span<double> values) override { world_.all_reduce(values, ReduceOp::max); }

 protected:
  GroupCoordinator& world() { return world_; }

 private:
  GroupCoordinator world_ = init({.device = Device::cpu()});
};

/// Each core copies the other's input, where it lies, to its own output.
class Read final : public Limit {
 public:
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    const std::array peer = {1 - rank()};
    const auto memory = std::make_shared<SharedMemory>(world().share_with(peer, bytes));
    theirs_[memory->data()] = memory->of_peer(peer[0]).data();
    return {memory, static_cast<std::byte*>(memory->data())};
  }
  void run(const Case& /*call*/, const Arguments& arguments) override {
    std::memcpy(arguments.out.data(), theirs_.at(arguments.in.data()), arguments.out.size_bytes());
  }

 private:
  std::map<const void*, const std::byte*> theirs_;
};

/// The ranks swap their inputs over one TCP connection, and never sleep.
class Socket final : public Limit {
 public:
  Socket() {
    const std::string address = world().rank_info(0).address;
    const detail::Fd listener = rank() == 0 ? detail::listen_tcp(address, 0) : detail::Fd();
    std::array<int, 1> port = {listener ? detail::local_port(listener.get()) : 0};
    world().broadcast(port, 0);
    const detail::TimePoint deadline = detail::deadline_after(world().timeout());
    if (!listener) socket_ = detail::connect_tcp(address, static_cast<std::uint16_t>(port[0]), deadline);
    while (!socket_) socket_ = detail::accept_connection(listener.get());
  }

  void run(const Case& /*call*/, const Arguments& arguments) override {
    std::string_view unsent(static_cast<const char*>(arguments.in.data()), arguments.in.size_bytes());
    std::span unfilled(static_cast<char*>(arguments.out.data()), arguments.out.size_bytes());
    while (!unsent.empty() || !unfilled.empty()) {
      // Both copies of a piece then stay in the cache.
      if (!unsent.empty() && unfilled.size() <= unsent.size() + piece_bytes)
        unsent.remove_prefix(detail::write_some(socket_.get(), unsent.substr(0, piece_bytes)));
      unfilled = unfilled.subspan(detail::read_some(socket_.get(), unfilled));
    }
  }

 private:
  static constexpr std::size_t piece_bytes = 256 * detail::kib;

  detail::Fd socket_;
};

/// Each rank encrypts its input as TLS would, in records of AES-128-GCM, and decrypts that to its output.
class Cipher final : public Limit {
 public:
  Cipher() {
    const std::array<unsigned char, 16> key{};
    expect(EVP_EncryptInit_ex2(sealer_.get(), EVP_aes_128_gcm(), key.data(), nullptr, nullptr));
    expect(EVP_DecryptInit_ex2(opener_.get(), EVP_aes_128_gcm(), key.data(), nullptr, nullptr));
  }

  void run(const Case& /*call*/, const Arguments& arguments) override {
    const auto* in = static_cast<const unsigned char*>(arguments.in.data());
    auto* out = static_cast<unsigned char*>(arguments.out.data());
    const std::array<unsigned char, 12> nonce{};
    std::array<unsigned char, 16> tag{};
    for (std::size_t at = 0, end = arguments.in.size_bytes(); at < end; at += record_.size()) {
      const auto length = static_cast<int>(std::min(record_.size(), end - at));
      int written = 0;
      expect(EVP_EncryptInit_ex2(sealer_.get(), nullptr, nullptr, nonce.data(), nullptr));
      expect(EVP_EncryptUpdate(sealer_.get(), record_.data(), &written, in + at, length));
      expect(EVP_EncryptFinal_ex(sealer_.get(), nullptr, &written));
      expect(EVP_CIPHER_CTX_ctrl(sealer_.get(), EVP_CTRL_AEAD_GET_TAG, tag.size(), tag.data()));
      expect(EVP_DecryptInit_ex2(opener_.get(), nullptr, nullptr, nonce.data(), nullptr));
      expect(EVP_DecryptUpdate(opener_.get(), out + at, &written, record_.data(), length));
      expect(EVP_CIPHER_CTX_ctrl(opener_.get(), EVP_CTRL_AEAD_SET_TAG, tag.size(), tag.data()));
      expect(EVP_DecryptFinal_ex(opener_.get(), nullptr, &written));
    }
  }

 private:
  using Context = std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)>;

  static void expect(int result) {
    if (result != 1) throw std::runtime_error("OpenSSL's AES-128-GCM failed");
  }

  Context sealer_{EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free};
  Context opener_{EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free};
  std::array<unsigned char, 16 * detail::kib> record_{};
};

std::unique_ptr<Contender> make_limit() {
  constexpr auto names = std::to_array<std::string_view>({"read", "socket", "cipher"});
  const std::string_view name = names.at(detail::parse_choice(
      "COMPARE_LIMIT", detail::environment_variable("COMPARE_LIMIT").value_or(""), names));
  if (name == "read") return std::make_unique<Read>();
  if (name == "socket") return std::make_unique<Socket>();
  return std::make_unique<Cipher>();
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  return collectives::bench::contender_main(argc, argv, collectives::bench::make_limit);
}

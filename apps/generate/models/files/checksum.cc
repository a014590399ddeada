#include "models/files/checksum.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <memory>
#include <vector>

#include "base/errors.h"

namespace collectives::detail {

std::string checksum_of(const InputFile& file, ChecksumKind kind) {
  const auto check = [&](bool succeeded) {
    if (!succeeded) throw_error(ErrorCode::system, "OpenSSL cannot compute the checksum of {}", file.path());
  };
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> digest(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  const EVP_MD* const method = kind == ChecksumKind::sha256 ? EVP_sha256() : EVP_sha1();
  check(digest && EVP_DigestInit_ex(digest.get(), method, nullptr) == 1);

  if (kind == ChecksumKind::git_blob) {
    const std::string header = fmt::format("blob {}", file.size());
    check(EVP_DigestUpdate(digest.get(), header.c_str(), header.size() + 1) == 1);
  }
  std::vector<std::byte> chunk(1 << 16);
  for (std::uint64_t offset = 0; offset < file.size(); offset += chunk.size()) {
    const MutableBytes part = slice(MutableBytes(chunk), 0, file.size() - offset);
    file.read(offset, part);
    check(EVP_DigestUpdate(digest.get(), part.data(), part.size()) == 1);
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> sum{};
  unsigned length = 0;
  check(EVP_DigestFinal_ex(digest.get(), sum.data(), &length) == 1);
  return fmt::format("{:02x}", fmt::join(sum.begin(), sum.begin() + length, ""));
}

}  // namespace collectives::detail

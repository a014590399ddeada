// What the Hub says about one model's files, and their bytes.
#pragma once

#include <collectives/error.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/files/http.h"
#include "models/files/hub.h"

namespace collectives::detail {

/// The commit and the checksum are hexadecimal, so they are safe as names in the cache.
struct RemoteFile {
  std::string name;
  std::string commit;
  std::string checksum;  ///< 64 digits of SHA-256, or 40 of Git's SHA-1.
  std::uint64_t size = 0;
};

struct Lookup {
  std::optional<RemoteFile> file;
  /// The Hub said that the commit lacks it. A mirror's bare 404 may hold only for now.
  bool absent_for_good = false;
};

bool is_commit_name(std::string_view text);

/// The server has said when to ask again.
class RetryLater : public Error {
 public:
  RetryLater(const std::string& message, std::chrono::seconds pause)
      : Error(ErrorCode::unavailable, message), pause_(pause) {}

  std::chrono::seconds pause() const noexcept { return pause_; }

 private:
  std::chrono::seconds pause_;
};

class HubClient {
 public:
  using Receiver = std::function<void(std::uint64_t offset, std::string_view bytes)>;

  /// `options` must outlive it.
  HubClient(std::string model, const HubOptions& options);

  /// Throws unavailable for what may pass, such as a server's trouble, and invalid_argument for a refusal.
  Lookup look_up(const std::string& name, const std::string& revision);
  /// The paths of all files on the main branch. They are not checked. It throws as look_up() does.
  std::vector<std::string> list_files();
  /// Asks for the bytes from `offset` on. The server may start at 0 instead, and may stop early.
  void download(const RemoteFile& file, std::uint64_t offset, const Receiver& receive);

 private:
  std::string url_of(const std::string& name, const std::string& revision) const;
  /// Sends the token if the request is for the endpoint. The Hub refuses an expired token even for a public
  /// model, so a refused request is sent again without it.
  HttpResponse send_once(const HttpRequest& request);
  /// Follows redirects until `is_enough` accepts a response or there are no more.
  HttpResponse send(HttpRequest request, const std::function<bool(const HttpResponse&)>& is_enough);
  [[noreturn]] void throw_refusal(const HttpResponse& response, const std::string& name) const;

  std::string model_;
  const HubOptions& options_;
  HttpClient http_;
  bool token_is_refused_ = false;
};

}  // namespace collectives::detail

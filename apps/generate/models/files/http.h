// Single HTTP requests, through libcurl.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"

namespace collectives::detail {

struct HttpResponse {
  long status = 0;
  std::map<std::string, std::string> headers;  ///< By their names in lower case.
  std::string redirect;                        ///< A whole URL, or empty.
  std::chrono::seconds retry_after{};  ///< From Retry-After, which gives seconds or a date. Zero without it.

  bool succeeded() const noexcept { return status >= 200 && status < 300; }
  /// Empty if there is none.
  std::string header(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  /// For connecting, and for each silence after that.
  Milliseconds timeout{};
  /// Takes the body of a successful response, a piece at a time. Without it the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view)> receive;
};

/// Keeps its connections open between requests.
class HttpClient {
 public:
  /// `certificates` is a file of authorities to trust, or empty for the system's.
  explicit HttpClient(std::string certificates);
  ~HttpClient();

  /// Follows no redirect. Throws unavailable if no whole response arrives.
  HttpResponse send(const HttpRequest& request);

 private:
  struct Curl;
  std::unique_ptr<Curl> curl_;
  std::string certificates_;
};

/// "https://host:port", as the URL spells it; empty unless it is HTTP or HTTPS.
std::string_view origin_of(std::string_view url);
/// Percent-encodes a path, but for its slashes.
std::string url_escape(std::string_view text);

}  // namespace collectives::detail

#pragma once

#include <filesystem>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/fd.h"

namespace collectives::detail {

struct MockRequest {
  std::string method;
  std::string file;
  std::string range_start;  ///< Empty without a Range header.
  bool has_token = false;
};

struct MockReply {
  int status = 200;
  std::string commit{};
  std::string etag{};
  std::string more_headers{};  ///< Whole lines.
  std::string body{};
  /// The connection closes after this much of the body.
  std::size_t cut_after = std::string::npos;
};

/// Serves a folder on the loopback interface as the Hub serves a model, under any name.
class MockHub {
 public:
  /// Changes what would be sent. It runs on the server's thread.
  using Meddler = std::function<void(const MockRequest&, MockReply&)>;

  explicit MockHub(std::filesystem::path folder);
  ~MockHub();

  const std::string& url() const noexcept { return url_; }
  void meddle(Meddler meddler);
  /// Those since the last call.
  std::vector<MockRequest> take_requests();

 private:
  void serve(const Fd& connection);
  MockReply reply_to(const MockRequest& request);

  std::filesystem::path folder_;
  Fd listener_;
  std::string url_;
  std::mutex mutex_;
  Meddler meddler_;
  std::vector<MockRequest> requests_;
  std::thread thread_;
};

inline const std::string mock_commit(40, 'c');
/// Stands for the file in a request for the list of files.
inline const std::string mock_listing = "(listing)";

}  // namespace collectives::detail

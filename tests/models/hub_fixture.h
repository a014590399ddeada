// A mock Hub with a tiny model, and an empty cache.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>

#include "models/files/checksum.h"
#include "models/files/hub.h"
#include "models/files/safetensors.h"
#include "models/mock_hub.h"
#include "models/refusal.h"
#include "models/tiny_model.h"

namespace collectives::detail {

inline std::atomic<bool> disk_lacks_links = false;

namespace fs = std::filesystem;

inline bool gets_weights(const MockRequest& request) {
  return request.method == "GET" && request.file == single_weights_name;
}

class Hub : public ::testing::Test {
 public:
  Hub() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH",
          "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
      ::unsetenv(name);
    }
    ::setenv("HF_ENDPOINT", (server.url() + "/").c_str(), 1);
    ::setenv("HF_HOME", home.path().c_str(), 1);
    ::setenv("HF_HUB_ETAG_TIMEOUT", "200", 1);
    ::setenv("HF_HUB_DOWNLOAD_TIMEOUT", "200", 1);
    ::setenv("no_proxy", "127.0.0.1", 1);
    test::write_tiny_model(source.path(), {.layers = 1});
  }
  ~Hub() override { disk_lacks_links = false; }

  static fs::path locate(const std::string& model = "owner/tiny", ProgressCallback progress = {}) {
    HubOptions options = HubOptions::from_environment();
    options.retry_pause = {};
    options.progress = std::move(progress);
    options.logger.level = LogLevel::off;
    return locate_model(model, options);
  }
  void expect_whole(const fs::path& folder) const {
    for (const char* name : {"config.json", "tokenizer.json", single_weights_name}) {
      EXPECT_TRUE(test::read_file(folder / name) == test::read_file(source / name)) << name;
    }
  }
  /// The files fetched since the last call, as FILE or FILE@OFFSET.
  std::string downloads() {
    std::vector<std::string> names;
    for (const MockRequest& request : server.take_requests()) {
      if (request.method == "GET" && request.file != mock_listing)
        names.push_back(request.file + (request.range_start.empty() ? "" : "@") + request.range_start);
    }
    return fmt::to_string(fmt::join(names, " "));
  }
  fs::path weights_blob() const {
    return repository / "blobs" / checksum_of(InputFile(source / single_weights_name), ChecksumKind::sha256);
  }
  /// Leaves the first 1000 bytes of the weights in the cache.
  void interrupt_download() {
    server.meddle([](const MockRequest& request, MockReply& reply) {
      if (gets_weights(request)) reply.cut_after = request.range_start.empty() ? 1000 : 0;
    });
    expect_refusal([] { locate(); }, {"cannot download owner/tiny"}, ErrorCode::unavailable);
    server.meddle({});
    server.take_requests();
  }

  Scratch source;
  Scratch home;
  MockHub server{source.path()};
  fs::path repository = home / "hub/models--owner--tiny";
};

}  // namespace collectives::detail

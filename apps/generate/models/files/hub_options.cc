#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/config.h"
#include "base/errors.h"
#include "base/text.h"
#include "models/files/http.h"
#include "models/files/hub.h"
#include "models/files/input_file.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

/// The first of them that is set.
std::optional<std::string> first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (auto value = environment_variable(name)) return value;
  }
  return std::nullopt;
}

/// Empty if none is set.
std::filesystem::path path_variable(std::initializer_list<const char*> names) {
  std::string path = first_variable(names).value_or("");
  const auto home = environment_variable("HOME");
  if (home && (path == "~" || path.starts_with("~/"))) path.replace(0, 1, *home);
  return path;
}

bool flag_variable(const char* name) {
  constexpr auto words =
      std::to_array<std::string_view>({"0", "1", "false", "true", "no", "yes", "off", "on"});
  return parse_choice(name, environment_variable(name).value_or("0"), words) % 2 == 1;
}

void read_timeout_variable(const char* name, Milliseconds& timeout) {
  const auto value = environment_variable(name);
  if (!value) return;
  constexpr std::int64_t day = 86400;  // libcurl refuses over 24 days
  timeout = std::chrono::seconds(std::min(parse_in_range(name, *value, 1, INT64_MAX), day));
}

std::filesystem::path user_cache_folder() {
  if (auto caches = path_variable({"XDG_CACHE_HOME"}); !caches.empty()) return caches;
  const auto home = path_variable({"HOME"});
  return home.empty() ? home : home / ".cache";
}

std::filesystem::path hub_home() {
  if (auto home = path_variable({"HF_HOME"}); !home.empty()) return home;
  const std::filesystem::path caches = user_cache_folder();
  return caches.empty() ? caches : caches / "huggingface";
}

std::string hub_token(const std::filesystem::path& home) {
  if (const auto token = first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) return *token;
  std::filesystem::path path = path_variable({"HF_TOKEN_PATH"});
  if (path.empty() && !home.empty()) path = home / "token";
  try {
    const InputFile file(path);
    return file.read_text(0, std::min<std::uint64_t>(file.size(), 65536));
  } catch (const Error&) {
    // There is none, or it is another user's in a shared HF_HOME. A model that needs one says so.
    return {};
  }
}

}  // namespace

std::filesystem::path model_copies_folder() {
  const auto hub = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"});
  // Users often share that cache, and a copy is private.
  if (!hub.empty() && !environment_variable("XDG_CACHE_HOME"))
    return hub / fmt::format(".collectives-models-v1-{}", ::geteuid());
  const std::filesystem::path caches = user_cache_folder();
  return caches.empty() ? caches : caches / "collectives/models-v1";
}

HubOptions HubOptions::from_environment() {
  HubOptions options;
  options.endpoint = environment_variable("HF_ENDPOINT").value_or("https://huggingface.co");
  if (origin_of(options.endpoint).empty()) {
    throw_invalid("HF_ENDPOINT is {}, but it must start with https:// or http://", quote(options.endpoint));
  }
  while (options.endpoint.ends_with('/')) options.endpoint.pop_back();

  const std::filesystem::path home = hub_home();
  options.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  if (options.cache.empty() && !home.empty()) options.cache = home / "hub";
  if (!flag_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
    options.token = trim_spaces(skip_byte_order_marks(hub_token(home)));
  options.offline = flag_variable("HF_HUB_OFFLINE") || flag_variable("TRANSFORMERS_OFFLINE");
  options.certificates =
      first_variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}).value_or("");
  read_timeout_variable("HF_HUB_ETAG_TIMEOUT", options.lookup_timeout);
  read_timeout_variable("HF_HUB_DOWNLOAD_TIMEOUT", options.download_timeout);
  if (!flag_variable("HF_HUB_DISABLE_PROGRESS_BARS")) options.progress = progress_bar();
  return options;
}

}  // namespace collectives::detail

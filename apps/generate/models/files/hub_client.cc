#include "models/files/hub_client.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "models/files/json_file.h"

namespace collectives::detail {
namespace {

bool is_hexadecimal(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string bare_etag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

bool is_denial(const HttpResponse& response) { return response.status == 401 || response.status == 403; }

/// Zero or less if the server does not say. The Hub's own header reads: RateLimit: "resolvers";r=0;t=55
std::chrono::seconds pause_asked_by(const HttpResponse& response) {
  const std::string limit = response.header("ratelimit");
  const std::size_t found = limit.find(";t=");
  if (response.retry_after.count() > 0 || response.status != 429 || found == std::string::npos) {
    return response.retry_after;
  }
  const std::string_view rest = std::string_view(limit).substr(found + 3);
  return std::chrono::seconds(parse_integer(rest.substr(0, rest.find_first_of(";, "))).value_or(0));
}

}  // namespace

bool is_commit_name(std::string_view text) { return is_hexadecimal(text, 40); }

HubClient::HubClient(std::string model, const HubOptions& options)
    : model_(std::move(model)), options_(options), http_(options.certificates) {
  if (std::ranges::any_of(options.token,
                          [](unsigned char letter) { return letter <= ' ' || letter > '~'; })) {
    throw_invalid("the token in HF_TOKEN or the token file must be one word of printable ASCII");
  }
}

std::string HubClient::url_of(const std::string& name, const std::string& revision) const {
  return fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, model_, revision, url_escape(name));
}

HttpResponse HubClient::send_once(const HttpRequest& request) {
  if (options_.token.empty() || token_is_refused_ || origin_of(request.url) != origin_of(options_.endpoint)) {
    return http_.send(request);
  }
  HttpRequest with_token = request;
  with_token.headers.push_back("Authorization: Bearer " + options_.token);
  HttpResponse response = http_.send(with_token);
  if (!is_denial(response)) return response;
  HttpResponse anonymous = http_.send(request);
  if (is_denial(anonymous)) return response;
  if (anonymous.succeeded() || !anonymous.redirect.empty()) {
    token_is_refused_ = true;
    options_.logger.write(
        LogLevel::warn,
        fmt::format("{} refuses the token in HF_TOKEN or the token file; {} does not need one",
                    options_.endpoint, model_));
  }
  return anonymous;
}

HttpResponse HubClient::send(HttpRequest request, const std::function<bool(const HttpResponse&)>& is_enough) {
  request.headers.emplace_back("Accept-Encoding: identity");  // so that sizes are the file's
  for (int redirects = 0; redirects <= 10; ++redirects) {
    HttpResponse response = send_once(request);
    if (is_enough(response) || response.redirect.empty()) return response;
    const std::string_view next = origin_of(response.redirect);
    if (next.empty() || (request.url.starts_with("https:") && !next.starts_with("https:"))) {
      throw_error(ErrorCode::system, "{} redirects to {}, which is not HTTPS", origin_of(request.url),
                  quote_briefly(response.redirect.substr(0, response.redirect.find('?'))));
    }
    request.url = response.redirect;
  }
  throw_error(ErrorCode::system, "{} redirects without end", options_.endpoint);
}

void HubClient::throw_refusal(const HttpResponse& response, const std::string& name) const {
  const long status = response.status;
  const char* const advice = options_.token.empty() ? "set HF_TOKEN to a token that may read it"
                                                    : "check that the token (HF_TOKEN) may read it";
  if (response.header("x-error-code") == "GatedRepo") {
    throw_invalid("the model {} is gated: accept its terms at {}/{}, and {}", model_, options_.endpoint,
                  model_, advice);
  }
  if (status == 401 || status == 403 || status == 404) {
    throw_invalid(
        "{} is not a folder here, and {} has no such model or will not give its {} (HTTP {}). Check the "
        "spelling; if the model is private, {}",
        quote(model_), options_.endpoint, name, status, advice);
  }
  const bool passing = status >= 500 || status == 429 || status == 408;
  const std::string answer =
      fmt::format("{} answers HTTP {} for {} of {}", options_.endpoint, status, name, model_);
  if (const std::chrono::seconds pause = pause_asked_by(response); passing && pause.count() > 0) {
    throw RetryLater(fmt::format("{}, and asks for a pause of {} s", answer, pause.count()), pause);
  }
  throw Error(passing ? ErrorCode::unavailable : ErrorCode::system, answer);
}

Lookup HubClient::look_up(const std::string& name, const std::string& revision) {
  RemoteFile file{.name = name, .commit = {}, .checksum = {}};
  std::string size;
  // A redirect describes the file in X-Linked headers; its own ETag and length are not the file's.
  const auto learn = [&](const HttpResponse& response) {
    const auto fill = [&](std::string& value, const char* linked, const char* own) {
      if (value.empty()) value = response.header(linked);
      if (value.empty() && response.succeeded()) value = response.header(own);
    };
    if (file.commit.empty()) file.commit = response.header("x-repo-commit");
    fill(file.checksum, "x-linked-etag", "etag");
    fill(size, "x-linked-size", "content-length");
    return !file.commit.empty() && !file.checksum.empty() && !size.empty();
  };
  const HttpResponse response =
      send({.url = url_of(name, revision), .headers = {}, .timeout = options_.lookup_timeout, .receive = {}},
           learn);
  if (!response.succeeded() && response.redirect.empty()) {
    // A mirror may give no code, but a commit is asked for only once the model is known to exist.
    const std::string code = response.header("x-error-code");
    if (code == "EntryNotFound" || (response.status == 404 && code.empty() && is_commit_name(revision))) {
      return {.file = std::nullopt, .absent_for_good = !code.empty()};
    }
    throw_refusal(response, name);
  }

  const auto refuse_unless = [&](bool good, std::string_view header, std::string_view value,
                                 std::string_view due) {
    if (good) return;
    throw_error(ErrorCode::system,
                "{} gives {} of {} the {} {}, which is not {}; is it the Hub or a mirror of it?",
                options_.endpoint, name, model_, header, quote_briefly(value), due);
  };
  file.checksum = bare_etag(file.checksum);
  const std::int64_t bytes = parse_integer(size).value_or(-1);
  refuse_unless(is_commit_name(revision) ? file.commit == revision : is_commit_name(file.commit),
                "X-Repo-Commit", file.commit, is_commit_name(revision) ? revision : "a commit");
  refuse_unless(is_hexadecimal(file.checksum, 40) || is_hexadecimal(file.checksum, 64), "ETag", file.checksum,
                "a checksum");
  refuse_unless(bytes >= 0, "length", size, "a size");
  file.size = bytes;
  return {.file = file};
}

std::vector<std::string> HubClient::list_files() {
  constexpr std::size_t longest_listing = 16 << 20;
  const std::string url = fmt::format("{}/api/models/{}/revision/main", options_.endpoint, model_);
  std::string body;
  const auto receive = [&](const HttpResponse&, std::string_view bytes) {
    if (body.append(bytes).size() <= longest_listing) return;
    throw_error(ErrorCode::system, "{} sends over {} bytes", url, longest_listing);
  };
  const HttpResponse response =
      send({.url = url, .headers = {}, .timeout = options_.lookup_timeout, .receive = receive},
           [](const HttpResponse&) { return false; });
  if (!response.succeeded()) throw_refusal(response, "list of files");
  const JsonFile listing = JsonFile::from_text(url, body);
  std::vector<std::string> names;
  for (const JsonField& file : listing.root()["siblings"].items()) names.push_back(file["rfilename"].text());
  return names;
}

void HubClient::download(const RemoteFile& file, std::uint64_t offset, const Receiver& receive) {
  HttpRequest request{.url = url_of(file.name, file.commit),
                      .headers = {},
                      .timeout = options_.download_timeout,
                      .receive = {}};
  if (offset > 0) request.headers.push_back(fmt::format("Range: bytes={}-", offset));
  std::uint64_t received = 0;
  request.receive = [&](const HttpResponse& response, std::string_view bytes) {
    const std::uint64_t at = (response.status == 206 ? offset : 0) + received;
    if (bytes.size() > file.size - at) {
      throw_error(ErrorCode::system, "{} sends more than the {} bytes of {}", options_.endpoint, file.size,
                  file.name);
    }
    receive(at, bytes);
    received += bytes.size();
  };
  const HttpResponse response = send(std::move(request), [](const HttpResponse&) { return false; });
  if (!response.succeeded()) throw_refusal(response, file.name);
}

}  // namespace collectives::detail

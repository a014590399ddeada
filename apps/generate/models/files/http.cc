#include "models/files/http.h"

#include <curl/curl.h>

#include <array>
#include <exception>
#include <new>

#include "base/errors.h"
#include "base/shared_library.h"
#include "base/text.h"
#include "base/thread.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

struct HttpExchange {
  const HttpRequest& request;
  HttpResponse response{};
  std::exception_ptr error{};

  void take_header(std::string_view line) {
    const std::size_t end_of_name = line.find_first_of(": ");
    if (end_of_name == std::string_view::npos) return;
    const std::string_view value = trim_spaces(line.substr(end_of_name + 1));
    if (line.starts_with("HTTP/")) {
      // A proxy's answer may have come first.
      response = {};
      response.status = parse_integer(value.substr(0, 3)).value_or(0);
    } else if (response.headers.size() < 1000) {
      std::string name(line.substr(0, end_of_name));
      for (char& letter : name)
        letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter | 0x20) : letter;
      response.headers[name] = value;
    }
  }
  void take_body(std::string_view bytes) {
    if (response.succeeded() && request.receive) request.receive(response, bytes);
  }
};

/// An exception must not pass through libcurl.
template <void (HttpExchange::*Take)(std::string_view)>
std::size_t on_curl_data(char* data, std::size_t, std::size_t bytes, void* context) noexcept {
  auto& exchange = *static_cast<HttpExchange*>(context);
  try {
    (exchange.*Take)({data, bytes});
    return bytes;
  } catch (...) {
    exchange.error = std::current_exception();
    return 0;
  }
}

}  // namespace

struct HttpClient::Curl {
  Curl() {
    if (!library.problem.empty())
      throw_error(ErrorCode::unavailable, "downloading needs libcurl: {}", library.problem);
    handle.reset(curl_easy_init());
  }

  // Linked in, it and the 30 libraries under it would add 5.5 ms to the start of every rank.
  SharedLibrary library = open_system_library("libcurl.so.4");
  COLLECTIVES_IMPORT(curl_easy_init);
  COLLECTIVES_IMPORT(curl_easy_cleanup);
  COLLECTIVES_IMPORT(curl_easy_setopt);
  COLLECTIVES_IMPORT(curl_easy_getinfo);
  COLLECTIVES_IMPORT(curl_easy_reset);
  COLLECTIVES_IMPORT(curl_easy_perform);
  COLLECTIVES_IMPORT(curl_easy_strerror);
  COLLECTIVES_IMPORT(curl_slist_append);
  COLLECTIVES_IMPORT(curl_slist_free_all);
  std::array<char, CURL_ERROR_SIZE> problem{};
  std::unique_ptr<CURL, decltype(curl_easy_cleanup)> handle{nullptr, curl_easy_cleanup};

  template <class Value>
  void set(CURLoption option, Value value) {
    if ((curl_easy_setopt)(handle.get(), option, value) != CURLE_OK) {
      throw_error(ErrorCode::unavailable, "libcurl refuses its option {}", static_cast<int>(option));
    }
  }
};

HttpClient::HttpClient(std::string certificates)
    : curl_(std::make_unique<Curl>()), certificates_(std::move(certificates)) {
  if (!curl_->handle) throw_error(ErrorCode::unavailable, "libcurl cannot start");
}

HttpClient::~HttpClient() {
  const SigpipeGuard guard;  // closing a TLS connection writes to it
  curl_.reset();
}

HttpResponse HttpClient::send(const HttpRequest& request) {
  Curl& curl = *curl_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl.curl_slist_free_all);
  for (const std::string& header : request.headers) {
    curl_slist* const list = curl.curl_slist_append(headers.get(), header.c_str());
    if (list == nullptr) throw std::bad_alloc();
    if (!headers) headers.reset(list);
  }
  HttpExchange exchange{request};
  const long seconds = std::chrono::ceil<std::chrono::seconds>(request.timeout).count();
  curl.curl_easy_reset(curl.handle.get());
  curl.set(CURLOPT_URL, request.url.c_str());
  curl.set(CURLOPT_NOBODY, request.receive ? 0L : 1L);
  curl.set(CURLOPT_HTTPHEADER, headers.get());
  curl.set(CURLOPT_USERAGENT, "collectives");
  curl.set(CURLOPT_NOSIGNAL, 1L);
  curl.set(CURLOPT_CONNECTTIMEOUT, seconds);
  curl.set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl.set(CURLOPT_LOW_SPEED_TIME, seconds);
  curl.set(CURLOPT_ERRORBUFFER, curl.problem.data());
  curl.set(CURLOPT_HEADERFUNCTION, &on_curl_data<&HttpExchange::take_header>);
  curl.set(CURLOPT_HEADERDATA, &exchange);
  curl.set(CURLOPT_WRITEFUNCTION, &on_curl_data<&HttpExchange::take_body>);
  curl.set(CURLOPT_WRITEDATA, &exchange);
  if (!certificates_.empty()) curl.set(CURLOPT_CAINFO, certificates_.c_str());

  const SigpipeGuard guard;
  const CURLcode result = curl.curl_easy_perform(curl.handle.get());
  if (exchange.error) std::rethrow_exception(exchange.error);
  if (result != CURLE_OK) {
    // Only the origin, since the rest of a signed URL is a secret.
    throw_error(ErrorCode::unavailable, "no whole answer from {}: {}", origin_of(request.url),
                curl.problem[0] != '\0' ? curl.problem.data() : curl.curl_easy_strerror(result));
  }
  char* redirect = nullptr;
  (curl.curl_easy_getinfo)(curl.handle.get(), CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) exchange.response.redirect = redirect;
  curl_off_t retry_after = 0;
  (curl.curl_easy_getinfo)(curl.handle.get(), CURLINFO_RETRY_AFTER, &retry_after);
  exchange.response.retry_after = std::chrono::seconds(retry_after);
  return std::move(exchange.response);
}

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string() : found->second;
}

std::string_view origin_of(std::string_view url) {
  if (!url.starts_with("http://") && !url.starts_with("https://")) return {};
  return url.substr(0, url.find_first_of("/?#", url.find("//") + 2));
}

std::string url_escape(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    escaped += is_name_character(letter) || letter == '/'
                   ? std::string(1, letter)
                   : fmt::format("%{:02X}", static_cast<unsigned char>(letter));
  }
  return escaped;
}

}  // namespace collectives::detail

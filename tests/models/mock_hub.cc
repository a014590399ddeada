#include "models/mock_hub.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>

#include "base/errors.h"
#include "base/text.h"
#include "models/files/checksum.h"
#include "models/tiny_model.h"

namespace collectives::detail {
namespace {

std::string text_between(const std::string& text, std::string_view before, std::string_view after) {
  const std::size_t found = text.find(before);
  if (found == std::string::npos) return {};
  const std::size_t start = found + before.size();
  return text.substr(start, text.find(after, start) - start);
}

std::string file_in_url(const std::string& path) {
  if (path.starts_with("/api/models/") && path.ends_with("/revision/main")) return mock_listing;
  constexpr std::string_view step = "/resolve/";
  const std::size_t found = path.find(step);
  return path.substr((found == std::string::npos ? path.rfind('/') : path.find('/', found + step.size())) +
                     1);
}

}  // namespace

MockHub::MockHub(std::filesystem::path folder)
    : folder_(std::move(folder)), listener_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  if (::bind(listener_.get(), generic, size) != 0 || ::listen(listener_.get(), 16) != 0 ||
      ::getsockname(listener_.get(), generic, &size) != 0) {
    throw_errno("listen on the loopback interface");
  }
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    while (const Fd connection{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) serve(connection);
  });
}

MockHub::~MockHub() {
  ::shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

void MockHub::meddle(Meddler meddler) {
  const std::lock_guard lock(mutex_);
  meddler_ = std::move(meddler);
}

std::vector<MockRequest> MockHub::take_requests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

MockReply MockHub::reply_to(const MockRequest& request) {
  MockReply reply{.commit = mock_commit};
  const std::filesystem::path path = folder_ / request.file;
  if (request.file == mock_listing) {
    std::vector<std::string> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder_)) {
      files.push_back(
          fmt::format(R"({{"rfilename": "{}"}})", entry.path().lexically_relative(folder_).string()));
    }
    reply.body = fmt::format(R"({{"siblings": [{}]}})", fmt::join(files, ", "));
  } else if (is_present(path)) {
    const bool large = request.file.ends_with(".safetensors") || request.file.ends_with(".gguf");
    reply.etag = checksum_of(InputFile(path), large ? ChecksumKind::sha256 : ChecksumKind::git_blob);
    reply.status = request.range_start.empty() ? 200 : 206;
    reply.body = test::read_file(path).substr(std::stoul("0" + request.range_start));
  } else {
    reply.status = 404;
    reply.more_headers = "X-Error-Code: EntryNotFound\r\n";
  }
  const std::lock_guard lock(mutex_);
  requests_.push_back(request);
  if (meddler_) meddler_(request, reply);
  return reply;
}

void MockHub::serve(const Fd& connection) {
  std::string head;
  for (std::array<char, 1024> chunk{}; !head.ends_with("\r\n\r\n");) {
    const ssize_t got = ::recv(connection.get(), chunk.data(), chunk.size(), 0);
    if (got <= 0) return;
    head.append(chunk.data(), got);
  }
  const MockRequest request{.method = text_between(head, "", " "),
                            .file = file_in_url(text_between(head, " ", " ")),
                            .range_start = text_between(head, "Range: bytes=", "-"),
                            .has_token = text_between(head, "Authorization: ", "\r") == "Bearer secret"};
  const MockReply reply = reply_to(request);
  const std::string bytes = fmt::format(
      "HTTP/1.1 {} Status\r\nConnection: close\r\nX-Repo-Commit: {}\r\nETag: \"{}\"\r\nContent-Length: "
      "{}\r\n{}\r\n{}",
      reply.status, reply.commit, reply.etag, reply.body.size(), reply.more_headers,
      request.method == "GET" ? reply.body.substr(0, reply.cut_after) : "");
  ::send(connection.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

}  // namespace collectives::detail

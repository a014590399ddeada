#include "support/network_namespaces.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/config.h"
#include "base/errors.h"

namespace collectives::test {
namespace {

using detail::Fd;
using detail::throw_errno;

/// Holds "<host> <user namespace or -> <namespace of host 0> <of host 1>...", as paths.
constexpr const char* placement_variable = "COLLECTIVES_TEST_NETWORK";
constexpr int not_installed = 127;

Fd open_namespace(const std::string& path) {
  Fd opened(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!opened) throw_errno("open " + path);
  return opened;
}

std::string path_of(const Fd& file) { return fmt::format("/proc/{}/fd/{}", ::getpid(), file.get()); }

/// Safe between fork() and exec().
bool enter(const Fd& space) { return !space || ::setns(space.get(), 0) == 0; }

/// A forked process that runs `body(socket)`, which makes only system calls. It is killed at the end.
class Child {
 public:
  template <class Body>
  explicit Child(const Body& body) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno("make sockets");
    socket_ = Fd(ends[0]);
    const Fd other_end(ends[1]);
    pid_ = ::fork();
    if (pid_ < 0) throw_errno("fork");
    if (pid_ != 0) return;
    ::close(ends[0]);
    body(ends[1]);
    std::_Exit(not_installed);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (pid_ > 0 && ::kill(pid_, SIGKILL) == 0) wait();
  }

  std::string proc(const char* file) const { return fmt::format("/proc/{}/{}", pid_, file); }

  std::string read_all() const {
    std::string text;
    std::array<char, 4096> block{};
    for (ssize_t got = 1; got > 0 || (got < 0 && errno == EINTR);) {
      got = ::read(socket_.get(), block.data(), block.size());
      if (got > 0) text.append(block.data(), static_cast<std::size_t>(got));
    }
    return text;
  }

  int wait() {
    int status = 0;
    while (::waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
    }
    pid_ = -1;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }

 private:
  Fd socket_;
  pid_t pid_ = -1;
};

/// Makes a namespace of `kind` inside `user`. A child does it, because a process with threads cannot.
Fd make_namespace(int kind, const Fd& user) {
  const Child maker([&](int socket) {
    char error = enter(user) && ::unshare(kind) == 0 ? '\0' : static_cast<char>(errno);
    if (::write(socket, &error, 1) != 1 || ::shutdown(socket, SHUT_WR) != 0) return;
    // Holds the namespace until it is killed or the test is gone.
    while (::read(socket, &error, 1) > 0) {
    }
  });
  const std::string answer = maker.read_all();
  const int error = answer.empty() ? ECHILD : static_cast<unsigned char>(answer[0]);
  if (error != 0) throw_errno("make a namespace", error);
  if (kind == CLONE_NEWNET) return open_namespace(maker.proc("ns/net"));
  std::ofstream(maker.proc("setgroups")) << "deny";
  std::ofstream(maker.proc("uid_map")) << fmt::format("0 {} 1", ::geteuid());
  std::ofstream(maker.proc("gid_map")) << fmt::format("0 {} 1", ::getegid());
  return open_namespace(maker.proc("ns/user"));
}

/// The program inherits `passed`.
NetworkNamespaces::Outcome run_in(const Fd& user, const Fd& network, std::vector<std::string> command,
                                  const Fd& passed = {}) {
  if (!network) detail::throw_invalid("there is no namespace to run {} in", command.at(0));
  const std::string program = find_program(command.at(0));
  if (program.empty()) return {not_installed, command[0] + " is not installed"};
  std::vector<char*> arguments(command.size() + 1, nullptr);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  Child child([&](int socket) {
    if (passed) ::fcntl(passed.get(), F_SETFD, 0);
    if (enter(user) && enter(network) && ::dup2(socket, STDOUT_FILENO) >= 0 &&
        ::dup2(socket, STDERR_FILENO) >= 0) {
      ::execv(program.c_str(), arguments.data());
    }
  });
  std::string output = child.read_all();
  return {child.wait(), std::move(output)};
}

/// Moves a rank to its host while it still has one thread, and returns the paths of all hosts.
std::vector<std::string> take_place() noexcept try {
  const auto placement = detail::environment_variable(placement_variable);
  if (!placement) return {};
  ::unsetenv(placement_variable);
  std::istringstream words(*placement);
  std::size_t host = 0;
  std::string user;
  words >> host >> user;
  // From inside a user namespace the test's descriptors are out of reach, so all are opened first.
  static std::vector<Fd> hosts;
  std::vector<std::string> paths;
  for (std::string path; words >> path;) paths.push_back(path_of(hosts.emplace_back(open_namespace(path))));
  if (!enter(user == "-" ? Fd() : open_namespace(user)) || !enter(hosts.at(host)))
    throw_errno("enter a host");
  return paths;
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s: %s\n", placement_variable, error.what());
  std::_Exit(1);
}

const std::vector<std::string> hosts_of_the_test = take_place();

}  // namespace

NetworkNamespaces::NetworkNamespaces(int hosts) {
  for (const std::string& path : hosts_of_the_test) hosts_.push_back(open_namespace(path));
  if (!hosts_.empty()) return;
  try {
    build(hosts);
  } catch (const Error& error) {
    obstacle_ = fmt::format("this machine cannot make hosts of network namespaces: {}", error.what());
  }
}

void NetworkNamespaces::build(int hosts) {
  try {
    outer_ = make_namespace(CLONE_NEWNET, user_);
  } catch (const Error&) {
    user_ = make_namespace(CLONE_NEWUSER, {});
    outer_ = make_namespace(CLONE_NEWNET, user_);
  }
  ip(outer_, {"link", "add", "name", "switch", "up", "type", "bridge"});
  for (int index = 0; index < hosts; ++index) {
    const Fd& host = hosts_.emplace_back(make_namespace(CLONE_NEWNET, user_));
    ip(outer_,
       {"link", "add", "name", fmt::format("port{}", index), "master", "switch", "up", "type", "veth", "peer",
        "name", interface, "netns", fmt::format("/proc/self/fd/{}", host.get())},
       host);
    ip(host, {"address", "add", address(index) + "/24", "dev", interface});
    ip(host, {"link", "set", interface, "up"});
    ip(host, {"link", "set", "lo", "up"});
  }
}

void NetworkNamespaces::ip(const Fd& network, std::vector<std::string> command, const Fd& passed) const {
  command.insert(command.begin(), "ip");
  const Outcome outcome = run_in(user_, network, command, passed);
  if (outcome.status != 0) detail::throw_error(ErrorCode::unavailable, "ip failed: {}", outcome.output);
}

void NetworkNamespaces::add_network(const std::string& name, const std::string& subnet) const {
  if (!outer_) return;
  ip(outer_, {"link", "add", "name", name, "up", "type", "bridge"});
  for (std::size_t index = 0; index < hosts_.size(); ++index) {
    const Fd& host = hosts_[index];
    ip(outer_,
       {"link", "add", "name", fmt::format("{}-{}", name, index), "master", name, "up", "type", "veth",
        "peer", "name", name, "netns", fmt::format("/proc/self/fd/{}", host.get())},
       host);
    ip(host, {"address", "add", fmt::format("{}{}/24", subnet, index + 1), "dev", name});
    ip(host, {"link", "set", name, "up"});
  }
}

void NetworkNamespaces::add_bridge(const std::string& name, const std::string& address) const {
  if (!outer_) return;
  for (const Fd& host : hosts_) {
    ip(host, {"link", "add", "name", name, "up", "type", "bridge"});
    ip(host, {"address", "add", address, "dev", name});
  }
}

std::string NetworkNamespaces::address(int host) { return fmt::format("198.51.100.{}", host + 1); }

std::map<std::string, std::string> NetworkNamespaces::environment(int host) const {
  std::string placement = fmt::format("{} {}", host, user_ ? path_of(user_) : "-");
  for (const Fd& network : hosts_) placement += ' ' + path_of(network);
  // The launcher's own store is outside, and an empty variable counts as unset.
  return {{placement_variable, placement},    {"MASTER_ADDR", address(0)}, {"MASTER_PORT", "29500"},
          {"COLLECTIVES_LAUNCHER_STORE", ""}, {"LOCAL_RANK", ""},          {"LOCAL_WORLD_SIZE", ""},
          {"COLLECTIVES_SOCKET_IFNAME", ""},  {"COLLECTIVES_HOST_ID", ""}};
}

std::string NetworkNamespaces::obstacle_to_filters() const {
  if (!obstacle_.empty()) return obstacle_;
  const std::vector<std::string> command{"nft", "add table inet cut"};
  const Outcome outcome = run(0, command);
  return outcome.status == 0 ? "" : "nftables cannot be used here: " + outcome.output;
}

void NetworkNamespaces::filter(int host, const std::string& input, const std::string& output) const {
  const Outcome outcome =
      run(host, {"nft", fmt::format("flush ruleset; table inet cut {{ "
                                    "chain in {{ type filter hook input priority 0; {}; }}; "
                                    "chain out {{ type filter hook postrouting priority 0; {}; }}; }}",
                                    input, output)});
  if (outcome.status != 0) throw std::runtime_error("nft failed: " + outcome.output);
}

NetworkNamespaces::Outcome NetworkNamespaces::run(int host, const std::vector<std::string>& command) const {
  return run_in(user_, hosts_.at(static_cast<std::size_t>(host)), command);
}

std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return name;
  std::istringstream folders(detail::environment_variable("PATH").value_or("") + ":/usr/sbin:/sbin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string path = fmt::format("{}/{}", folder, name);
    if (!folder.empty() && ::access(path.c_str(), X_OK) == 0) return path;
  }
  return {};
}

}  // namespace collectives::test

#include "testing/report.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "base/errors.h"
#include "base/wire.h"

namespace collectives::detail {

Fd make_report_file() {
  Fd file(::memfd_create("collectives-test-reports", 0));
  if (!file || ::fcntl(file.get(), F_SETFL, O_APPEND) != 0) throw_errno("make a file for the ranks' reports");
  return file;
}

void append_report(int fd, const RankReport& report) {
  const std::string bytes = encode(report.kind, report.rank, report.file, report.line, report.text,
                                   report.time.time_since_epoch().count());
  // One write, so that reports from several ranks cannot interleave.
  if (::write(fd, bytes.data(), bytes.size()) < 0) throw_errno("report to the test");
}

std::vector<RankReport> read_reports(int fd) {
  std::string bytes;
  std::array<char, 16384> buffer{};
  ssize_t size = 0;
  while ((size = ::pread(fd, buffer.data(), buffer.size(), static_cast<off_t>(bytes.size()))) > 0) {
    bytes.append(buffer.data(), static_cast<std::size_t>(size));
  }
  std::vector<RankReport> reports;
  try {
    for (WireReader reader(bytes); !reader.done();) {
      reports.push_back({reader.get<RankReport::Kind>(), reader.get<int>(), reader.get<std::string>(),
                         reader.get<int>(), reader.get<std::string>(),
                         TimePoint(Clock::duration(reader.get<Clock::rep>()))});
    }
  } catch (const Error&) {
    reports.push_back(
        {.kind = RankReport::Kind::failure, .text = "A rank was killed in the middle of a report."});
  }
  return reports;
}

}  // namespace collectives::detail

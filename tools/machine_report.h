// The part of `collectives doctor` that takes no other rank.
#pragma once

#include <string>
#include <string_view>

namespace collectives::tools {

/// One indented line of the report. Further lines of `text` line up under its first.
std::string report_line(std::string_view label, std::string_view text);

/// Lines on the CPU, the GPUs, the libraries and the network interfaces.
std::string describe_machine();

/// "eth0 (10.0.0.2)" for an address of this machine.
std::string describe_interface(const std::string& address);

}  // namespace collectives::tools

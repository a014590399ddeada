// The status with which SystemExit ends the program. Python does not give it to the handlers of atexit.
#pragma once

namespace collectives::pytorch {

/// Call it once, with the GIL.
void watch_exit_status();

/// Whether the interpreter is exiting because of a SystemExit whose status is not 0.
bool exit_status_is_failure();

}  // namespace collectives::pytorch

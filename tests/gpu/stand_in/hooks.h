// What tests can ask of the stand-in, beyond CUDA's and NCCL's own functions.
#pragma once

extern "C" {

/// Gives the oldest live communicator an asynchronous error. Its kernels hang from then on.
void stand_in_break_communicator();
/// How often this process has called one of the functions that make or end something, such as
/// "ncclCommSplit".
long stand_in_calls_to(const char* function);
}

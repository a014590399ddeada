// Process groups and collective communication. Start with collectives::init().
#pragma once

#include <collectives/buffer.h>
#include <collectives/channel.h>
#include <collectives/communicator.h>
#include <collectives/error.h>
#include <collectives/experts.h>
#include <collectives/gradient_buckets.h>
#include <collectives/group.h>
#include <collectives/init.h>
#include <collectives/mesh.h>
#include <collectives/nonblocking.h>
#include <collectives/recorder.h>
#include <collectives/shared_memory.h>
#include <collectives/tensor.h>
#include <collectives/types.h>
#include <collectives/while_waiting.h>
#include <collectives/work.h>

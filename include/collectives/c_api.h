/* The C99 interface. Each function is the C++ call of the same name, and keeps its contract.
 *
 * A function that can fail returns COLLECTIVES_OK or the error's code, and no exception leaves it. A handle
 * that it was to make is then NULL. Every options pointer may be NULL, and a member that is zero has its
 * default. */
#ifndef COLLECTIVES_C_API_H
#define COLLECTIVES_C_API_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): this is C */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** A GroupCoordinator. Groups and works can be freed in any order. */
typedef struct collectives_group collectives_group;
typedef struct collectives_work collectives_work;

/** What a function returns: success, or an ErrorCode. */
enum {
  COLLECTIVES_OK,
  COLLECTIVES_INVALID_ARGUMENT,
  COLLECTIVES_CONTRACT_VIOLATION,
  COLLECTIVES_TIMEOUT,
  COLLECTIVES_PEER_LOST,
  COLLECTIVES_ABORTED,
  COLLECTIVES_UNAVAILABLE,
  COLLECTIVES_SYSTEM
};

/** A buffer's type. */
enum {
  COLLECTIVES_INT8,
  COLLECTIVES_UINT8,
  COLLECTIVES_INT32,
  COLLECTIVES_UINT32,
  COLLECTIVES_INT64,
  COLLECTIVES_UINT64,
  COLLECTIVES_FLOAT16,
  COLLECTIVES_BFLOAT16,
  COLLECTIVES_FLOAT32,
  COLLECTIVES_FLOAT64,
  COLLECTIVES_FLOAT8_E4M3,
  COLLECTIVES_FLOAT8_E5M2
};

/** A reduction. */
enum {
  COLLECTIVES_SUM,
  COLLECTIVES_PRODUCT,
  COLLECTIVES_MIN,
  COLLECTIVES_MAX,
  COLLECTIVES_AVG,
  COLLECTIVES_BIT_AND,
  COLLECTIVES_BIT_OR,
  COLLECTIVES_BIT_XOR
};

/** A line's importance in the log. */
enum { COLLECTIVES_LOG_ERROR = 1, COLLECTIVES_LOG_WARN, COLLECTIVES_LOG_INFO, COLLECTIVES_LOG_DEBUG };

/** A device. CUDA device i is COLLECTIVES_CUDA + i. The default is the CPU for a buffer, and for a group the
 * local rank's GPU, if there is one. */
enum { COLLECTIVES_CPU = 1, COLLECTIVES_CUDA };

/** For a timeout. */
enum { COLLECTIVES_NO_TIMEOUT = -1 };

typedef struct collectives_buffer {
  void* data;
  size_t count;
  int type;
  int device;
} collectives_buffer;

typedef struct collectives_transfer {
  collectives_buffer buffer;
  int is_send;
  int peer;
  int tag;
} collectives_transfer;

typedef struct collectives_group_options {
  const char* name;
  /** As in COLLECTIVES_CPU_BACKEND, such as "tcp". */
  const char* cpu_backend;
  const char* device_backend;
  int64_t timeout_ms;
  int device;
  /** Only for a new world. `message` lasts until the callback returns. */
  void (*log)(void* context, int level, const char* message);
  void* log_context;
} collectives_group_options;

typedef struct collectives_call_options {
  /** A cudaStream_t. */
  void* stream;
  int64_t timeout_ms;
  int quantize;
  /** If this is set, the call does not wait, and leaves a handle here. exchange and synchronize refuse it. */
  collectives_work** work;
} collectives_call_options;

const char* collectives_version(void);

/** The message of the last error on this thread. It lasts until the next one. */
const char* collectives_error_message(void);
/** The world ranks at fault for it, likewise. `count` gets how many they are. */
const int* collectives_error_culprits(size_t* count);

int collectives_init(const collectives_group_options* options, collectives_group** world);
/** Reads nothing from a launcher. Rank 0 listens on `address`, "host:port". */
int collectives_init_at(int rank, int size, const char* address, const collectives_group_options* options,
                        collectives_group** world);
/** It takes NULL too. */
void collectives_group_free(collectives_group* group);

/** These three give -1 for NULL. */
int collectives_rank(const collectives_group* group);
int collectives_size(const collectives_group* group);
int collectives_is_newcomer(const collectives_group* group);
/** The members' world ranks, which last as long as the group. */
const int* collectives_ranks(const collectives_group* group);

/** `ranks` holds `lists` lists end to end, whose lengths are in `sizes`. A rank in none gets NULL. */
int collectives_split_group(collectives_group* group, const int* ranks, const size_t* sizes, size_t lists,
                            const collectives_group_options* options, collectives_group** child);
int collectives_new_group(collectives_group* group, const int* ranks, size_t size, const char* key,
                          const collectives_group_options* options, collectives_group** child);

/** Each gives a new handle, and the old one must still be freed. */
int collectives_shrink(collectives_group* group, collectives_group** next);
int collectives_repair(collectives_group* group, collectives_group** next);
int collectives_grow(collectives_group* group, collectives_group** next);
/** `reason` may be NULL. */
int collectives_abort(collectives_group* group, const char* reason);

/* Counts have an entry for each rank, and make a call its _v form. With NULL the blocks are equal. */

int collectives_all_reduce(collectives_group* group, collectives_buffer in, collectives_buffer out, int op,
                           const collectives_call_options* options);
int collectives_reduce(collectives_group* group, collectives_buffer in, collectives_buffer out, int root,
                       int op, const collectives_call_options* options);
int collectives_reduce_scatter(collectives_group* group, collectives_buffer in, const size_t* in_counts,
                               collectives_buffer out, int op, const collectives_call_options* options);
int collectives_broadcast(collectives_group* group, collectives_buffer data, int root,
                          const collectives_call_options* options);
int collectives_all_gather(collectives_group* group, collectives_buffer in, collectives_buffer out,
                           const size_t* out_counts, const collectives_call_options* options);
int collectives_gather(collectives_group* group, collectives_buffer in, collectives_buffer out, int root,
                       const collectives_call_options* options);
int collectives_scatter(collectives_group* group, collectives_buffer in, collectives_buffer out, int root,
                        const collectives_call_options* options);
int collectives_all_to_all(collectives_group* group, collectives_buffer in, const size_t* in_counts,
                           collectives_buffer out, const size_t* out_counts,
                           const collectives_call_options* options);
int collectives_barrier(collectives_group* group, const collectives_call_options* options);

int collectives_send(collectives_group* group, collectives_buffer data, int peer, int tag,
                     const collectives_call_options* options);
int collectives_recv(collectives_group* group, collectives_buffer data, int peer, int tag,
                     const collectives_call_options* options);
int collectives_recv_any(collectives_group* group, collectives_buffer data, int* sender, int tag,
                         const collectives_call_options* options);
int collectives_exchange(collectives_group* group, const collectives_transfer* transfers, size_t count,
                         const collectives_call_options* options);
int collectives_synchronize(collectives_group* group, const collectives_call_options* options);

int collectives_work_wait(collectives_work* work);
int collectives_work_test(collectives_work* work, int* has_finished);
/** Waits for a work that is unfinished. It takes NULL too. */
void collectives_work_free(collectives_work* work);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif

/* Three ranks use every function of the C interface, and then lose and replace one of their number. */
#define _POSIX_C_SOURCE 200809L
#include <collectives/c_api.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(int holds, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: failed; the last error was: %s\n", line, collectives_error_message());
  exit(1);
}

#define CHECK(condition) check(condition, __LINE__)
#define OK(call) CHECK((call) == COLLECTIVES_OK)
#define FAILS(call, code, text) CHECK((call) == (code) && strstr(collectives_error_message(), text) != NULL)
#define HOLDS(array, ...) CHECK(memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})) == 0)

static collectives_buffer ints(int* data, size_t count) {
  return (collectives_buffer){data, count, COLLECTIVES_INT32, 0};
}

static collectives_work* work;

/* Waits for the call, if it has left a work. */
static int finished(int status) {
  int has_finished = 0;
  if (status != COLLECTIVES_OK || work == NULL) return status;
  OK(collectives_work_wait(work));
  OK(collectives_work_test(work, &has_finished));
  CHECK(has_finished);
  collectives_work_free(work);
  work = NULL;
  return status;
}

static void check_collectives(collectives_group* group, const collectives_call_options* options) {
  const int rank = collectives_rank(group);
  const size_t counts[] = {1, 0, 2};
  const size_t own[] = {counts[rank], counts[rank], counts[rank]};
  int in[] = {rank, 10 + rank, 20 + rank};
  int out[6] = {0};
  OK(finished(collectives_all_reduce(group, ints(in, 3), ints(out, 3), COLLECTIVES_SUM, options)));
  HOLDS(out, 3, 33, 63);
  OK(finished(collectives_reduce(group, ints(in, 2), ints(out, 2), 1, COLLECTIVES_MAX, options)));
  CHECK(out[1] == (rank == 1 ? 12 : 33));
  OK(finished(collectives_reduce_scatter(group, ints(in, 3), NULL, ints(out, 1), COLLECTIVES_MIN, options)));
  HOLDS(out, 10 * rank);
  OK(finished(collectives_reduce_scatter(group, ints(in, 3), counts, ints(out, counts[rank]), COLLECTIVES_AVG,
                                         options)));
  CHECK(rank != 2 || (out[0] == 11 && out[1] == 21));
  OK(finished(collectives_all_gather(group, ints(in, 1), ints(out, 3), NULL, options)));
  HOLDS(out, 0, 1, 2);
  OK(finished(collectives_all_gather(group, ints(in, counts[rank]), ints(out, 3), counts, options)));
  HOLDS(out, 0, 2, 12);
  OK(finished(collectives_gather(group, ints(in + 2, 1), ints(out, 3), 0, options)));
  CHECK(out[2] == (rank == 0 ? 22 : 12));
  OK(finished(collectives_scatter(group, ints(in, 3), ints(out, 1), 2, options)));
  HOLDS(out, 10 * rank + 2);
  OK(finished(collectives_all_to_all(group, ints(in, 3), NULL, ints(out, 3), NULL, options)));
  HOLDS(out, 10 * rank, 10 * rank + 1, 10 * rank + 2);
  OK(finished(collectives_all_to_all(group, ints(in, 3), counts, ints(out, 3 * counts[rank]), own, options)));
  if (rank == 2) HOLDS(out, 10, 20, 11, 21, 12, 22);
  OK(finished(collectives_broadcast(group, ints(in, 3), 1, options)));
  HOLDS(in, 1, 11, 21);
  OK(finished(collectives_barrier(group, options)));
}

static void check_transfers(collectives_group* group, const collectives_call_options* options) {
  int rank = collectives_rank(group);
  const int next = (rank + 1) % 3;
  const int previous = (rank + 2) % 3;
  int got = -1;
  int sender = -1;
  const collectives_transfer ring[] = {{ints(&rank, 1), 1, previous, 0}, {ints(&got, 1), 0, next, 0}};
  OK(collectives_exchange(group, ring, 2, NULL));
  CHECK(got == next);
  OK(finished(collectives_send(group, ints(&rank, 1), next, 7, options)));
  OK(finished(collectives_recv(group, ints(&got, 1), previous, 7, options)));
  CHECK(got == previous);
  OK(finished(collectives_send(group, ints(&rank, 1), previous, 8, options)));
  OK(finished(collectives_recv_any(group, ints(&got, 1), &sender, 8, options)));
  CHECK(got == next && sender == next);
  OK(collectives_synchronize(group, NULL));
}

static void check_subgroups(collectives_group* world) {
  const int rank = collectives_rank(world);
  const collectives_group_options options = {
      .name = "pair", .cpu_backend = "tcp", .timeout_ms = COLLECTIVES_NO_TIMEOUT};
  collectives_group* pair = world;
  size_t count = 0;
  OK(collectives_split_group(world, (int[]){2, 0}, (size_t[]){2}, 1, &options, &pair));
  CHECK((pair == NULL) == (rank == 1));
  if (pair == NULL) return;
  HOLDS(collectives_ranks(pair), 2, 0);
  if (rank == 2) OK(collectives_abort(pair, "enough"));
  FAILS(collectives_barrier(pair, NULL), COLLECTIVES_ABORTED, "enough");
  CHECK(*collectives_error_culprits(&count) == 2 && count == 1);
  collectives_group_free(pair);
  OK(collectives_new_group(world, (int[]){0, 2}, 2, "again", NULL, &pair));
  CHECK(collectives_size(pair) == 2);
  OK(collectives_barrier(pair, NULL));
  collectives_group_free(pair);
}

static void check_bad_arguments(collectives_group* world) {
  const int invalid = COLLECTIVES_INVALID_ARGUMENT;
  const collectives_group_options typo = {.cpu_backend = "tpc"};
  const collectives_call_options later = {.work = &work};
  collectives_group* none = world;
  int value = 0;
  collectives_buffer one = ints(&value, 1);
  FAILS(collectives_barrier(NULL, NULL), invalid, "`group` is NULL");
  FAILS(collectives_init(NULL, NULL), invalid, "`world` is NULL");
  FAILS(collectives_init_at(0, 1, "localhost:1", &typo, &none), invalid, "tpc");
  CHECK(none == NULL && collectives_rank(none) == -1);
  FAILS(collectives_split_group(world, NULL, (size_t[]){2}, 1, NULL, &none), invalid, "`ranks` is NULL");
  FAILS(collectives_all_reduce(world, one, one, 99, &later), invalid, "the reduction is 99");
  FAILS(collectives_all_reduce(world, one, one, COLLECTIVES_SUM, &(collectives_call_options){.quantize = 1}),
        invalid, "quantized");
  FAILS(collectives_all_to_all(world, one, (size_t[]){1, 0, 0}, one, NULL, NULL), invalid, "has 0 counts");
  FAILS(collectives_recv_any(world, one, NULL, 0, NULL), invalid, "`sender` is NULL");
  FAILS(collectives_exchange(world, NULL, 0, &later), invalid, "always waits");
  FAILS(collectives_barrier(world, &(collectives_call_options){.timeout_ms = -5}), invalid, "timeout");
  FAILS(collectives_work_wait(NULL), invalid, "`work` is NULL");
  one.device = COLLECTIVES_CUDA;
  FAILS(collectives_broadcast(world, one, 0, NULL), invalid, "CUDA device 0");
  CHECK(work == NULL);
}

static void count_joins(void* joins, int level, const char* message) {
  *(int*)joins += level == COLLECTIVES_LOG_INFO && strstr(message, "joined 3 ranks") != NULL;
}

static void move_on(collectives_group** group, int (*call)(collectives_group*, collectives_group**)) {
  collectives_group* next = NULL;
  OK(call(*group, &next));
  collectives_group_free(*group);
  *group = next;
}

int main(void) {
  static int joins;
  const collectives_group_options options = {
      .device = COLLECTIVES_CPU, .log = count_joins, .log_context = &joins};
  const collectives_call_options later = {.work = &work};
  collectives_group* world = NULL;
  size_t count = 0;
  setenv("COLLECTIVES_LOG", "info", 1);
  OK(collectives_init(&options, &world));
  CHECK(joins == 1 && strchr(collectives_version(), '.') != NULL);
  if (!collectives_is_newcomer(world)) {
    check_bad_arguments(world);
    check_collectives(world, NULL);
    check_transfers(world, NULL);
    check_subgroups(world);
    move_on(&world, collectives_grow);
    move_on(&world, collectives_shrink);
    if (collectives_rank(world) == 1) raise(SIGKILL);
    FAILS(collectives_barrier(world, NULL), COLLECTIVES_PEER_LOST, "world rank 1");
    CHECK(*collectives_error_culprits(&count) == 1 && count == 1);
    move_on(&world, collectives_repair);
  }
  HOLDS(collectives_ranks(world), 0, 3, 2);
  check_collectives(world, &later);
  check_transfers(world, &later);
  OK(collectives_barrier(world, NULL));
  if (collectives_rank(world) == 0) puts("all passed");
  collectives_group_free(world);
  return 0;
}

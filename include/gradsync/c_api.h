/* gradsync's C interface, in C11. Link `gradsync::c`, or ask pkg-config for `gradsync`.
 * docs/c.md and docs/c-reference.md are its manual.
 *
 * - A function that can fail returns 0 or a negative status, and `gradsync_last_error` says why.
 *   No exception crosses this interface.
 * - Every struct begins with `struct_size`. Set it to the struct's `sizeof`, also for one that
 *   gradsync fills in. Zero is the default of every other field, and NULL options are all defaults.
 * - Text and arrays that are passed in are copied. Parameters' values and gradients are not.
 * - A `stream` is a `cudaStream_t`. NULL is the default stream, and host backends ignore it.
 * - Callbacks must return: no exception, and no longjmp. */

#ifndef GRADSYNC_C_API_H
#define GRADSYNC_C_API_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using) */

/* ---- The library ---- */

/** The library's version, as in `GRADSYNC_VERSION`: 10203 is 1.2.3. */
int gradsync_version(void);

enum { GRADSYNC_WITH_MPI = 1, GRADSYNC_WITH_GLOO = 2, GRADSYNC_WITH_NCCL = 4 };
/** The optional backends that were built in, as a mask. The others return a usage error. */
int gradsync_features(void);

/** Element types. A parameter has one of the first four. */
enum {
  GRADSYNC_F32 = 0,
  GRADSYNC_F64 = 1,
  GRADSYNC_F16 = 2,
  GRADSYNC_BF16 = 3,
  GRADSYNC_U8 = 4,
  GRADSYNC_I32 = 5,
  GRADSYNC_I64 = 6
};
/** Bytes in one element, or 0 for an unknown type. */
size_t gradsync_dtype_size(int dtype);

/* ---- Errors ---- */

typedef int gradsync_status;
enum {
  GRADSYNC_OK = 0,
  GRADSYNC_ERROR_USAGE = -1,            /**< A bad argument or order of calls. Nothing changed. */
  GRADSYNC_ERROR_PLAN = -2,             /**< The groups do not make a plan. */
  GRADSYNC_ERROR_MISMATCH = -3,         /**< The ranks disagree. */
  GRADSYNC_ERROR_UNUSED_PARAMETER = -4, /**< The step was rejected. The next one can run. */
  GRADSYNC_ERROR_DRIFT = -5,            /**< The replicas' values differ. */
  GRADSYNC_ERROR_RESOURCE = -6,         /**< A limit was passed, or memory could not be had. */
  GRADSYNC_ERROR_TIMEOUT = -7,          /**< A wait passed its deadline. */
  GRADSYNC_ERROR_PEER = -8,             /**< Another rank failed or left. */
  GRADSYNC_ERROR_BACKEND = -9,          /**< MPI, Gloo, NCCL, a callback or the system failed. */
  GRADSYNC_ERROR_ABORTED = -10,         /**< This rank gave up, or was interrupted. */
  GRADSYNC_ERROR_OTHER = -11,           /**< Anything else that the C++ library threw. */
  GRADSYNC_ERROR_MEMBERSHIP = -12,      /**< This rank cannot go on in a job that may lose ranks. */
  GRADSYNC_ERROR_JOIN = -13             /**< It could not start or join one, and lacks its state. */
};

typedef struct gradsync_error {
  size_t struct_size;
  gradsync_status status;
  const char* message; /**< UTF-8. It names the cause, the step, the ranks and the parameters. */
  int64_t step;        /**< Counted from 0, or -1 if the error belongs to none. */
  const int* ranks;    /**< Those at fault, ascending. */
  size_t rank_count;
  const char* const* parameters; /**< The names of those involved. */
  size_t parameter_count;
} gradsync_error;

/** This thread's last failure. Never NULL, and valid until the thread's next failure. */
const gradsync_error* gradsync_last_error(void);

/* ---- Backends ---- */

/** This rank's membership of a group of ranks. Each reducer that is built on it opens connections
 * of its own, so the ranks must build their reducers in one order. One thread at a time uses it. */
typedef struct gradsync_backend gradsync_backend;

/** Its reducers go on working. NULL is allowed, as in the other destroy functions. It does nothing
 * to the backend that a `gradsync_rank_main` borrows. */
void gradsync_backend_destroy(gradsync_backend* backend);
/** -1 for NULL. */
int gradsync_backend_rank(const gradsync_backend* backend);
int gradsync_backend_size(const gradsync_backend* backend);

/** The body of a rank. `backend` is borrowed. It returns 0, the status of its last call that
 * failed, or a positive number for a failure of its own. */
typedef int (*gradsync_rank_main)(gradsync_backend* backend, void* context);

/** Runs each rank on a thread, and waits for all. It returns the error of the lowest rank that
 * failed, preferring a cause to its effects. A positive result is `GRADSYNC_ERROR_ABORTED`. */
gradsync_status gradsync_run_threads(int ranks, gradsync_rank_main rank_main, void* context);

typedef struct gradsync_process_options {
  size_t struct_size;
  /** How long ranks may go on after one has failed, before they are killed. The default is 10. */
  double grace_seconds;
} gradsync_process_options;

/** The same with forked processes that share memory. Call it before starting threads, MPI or CUDA.
 * It passes Ctrl-C on, and leaves no child behind. */
gradsync_status gradsync_run_processes(int ranks, gradsync_rank_main rank_main, void* context,
                                       const gradsync_process_options* options);

/** Fills `backends[0]` to `backends[ranks - 1]`, for threads of the caller's. */
gradsync_status gradsync_backend_threads(int ranks, gradsync_backend** backends);

/** For a process that torchrun, srun or mpirun has started: shared memory within each host, and
 * Gloo between them. */
gradsync_status gradsync_backend_from_environment(gradsync_backend** backend);

typedef struct gradsync_gloo_options {
  size_t struct_size;
  int rank;
  int size;
  const char* folder;            /**< Where the ranks meet. All must see it. */
  const char* network_interface; /**< Such as "eth0". */
} gradsync_gloo_options;

gradsync_status gradsync_backend_gloo(const gradsync_gloo_options* options,
                                      gradsync_backend** backend);

typedef struct gradsync_mpi_options {
  size_t struct_size;
  /** Points to an `MPI_Comm`, which must outlive the backend. NULL means `MPI_COMM_WORLD`. */
  const void* communicator;
  size_t chunk_bytes;        /**< The largest message. The default is 256 KiB. */
  int64_t native_all_reduce; /**< Nonzero to sum with `MPI_Iallreduce`. */
} gradsync_mpi_options;

/** MPI must be running with `MPI_THREAD_MULTIPLE`. */
gradsync_status gradsync_backend_mpi(const gradsync_mpi_options* options,
                                     gradsync_backend** backend);
/** For a program that does not call MPI itself: starts it unless it is running, and ends what was
 * started. Destroy the reducers before the end, and leave the end out after a failure. */
gradsync_status gradsync_mpi_start(void);
gradsync_status gradsync_mpi_end(void);

/** Ranks on one host sum straight from each other's memory, and `inner` carries the rest. Ranks
 * with the same `host` text count as one host, and NULL means the real one. `inner` may then be
 * destroyed. */
gradsync_status gradsync_backend_shared_memory(gradsync_backend* inner, const char* host,
                                               gradsync_backend** backend);

/** Set one of `host`, `communicator` and `id_file`. */
typedef struct gradsync_nccl_options {
  size_t struct_size;
  gradsync_backend* host; /**< Carries the set-up and the step record. It may then be destroyed. */
  void* communicator;     /**< An `ncclComm_t` with the ranks, which must outlive the backend. */
  const char* id_file;    /**< A path that all ranks see, and that does not exist yet. */
  int rank;               /**< These two go with `id_file`. */
  int size;
  void* stream;             /**< For the collectives. By default, a new one of high priority. */
  int64_t register_buffers; /**< Nonzero to register the gradients' memory with NCCL. */
} gradsync_nccl_options;

/** On the calling thread's current GPU. */
gradsync_status gradsync_backend_nccl(const gradsync_nccl_options* options,
                                      gradsync_backend** backend);

/** The deadline of the collective that a callback is in. */
typedef struct gradsync_watch gradsync_watch;
/** Call it at least every 50 ms while waiting. If it fails, return its status. */
gradsync_status gradsync_watch_check(gradsync_watch* watch);
/** Says why the callback fails, and gives the status to return: `GRADSYNC_ERROR_PEER` for a `peer`
 * that is gone, or `GRADSYNC_ERROR_BACKEND` if `peer` is -1. */
gradsync_status gradsync_watch_fail(gradsync_watch* watch, int peer, const char* message);

/** A backend of the caller's, on host memory. It serves one reducer at a time. All ranks get the
 * same calls in the same order, one at a time but not always on one thread. Each returns 0 once it
 * is complete. `bounds` has `size + 1` element offsets: rank r owns `[bounds[r], bounds[r + 1])`.
 */
typedef struct gradsync_callbacks {
  size_t struct_size;
  void* context;
  int rank;
  int size;
  /** Sums floating-point elements over the ranks, in place, with the same bits on every rank. */
  int (*all_reduce)(void* context, void* data, size_t count, int dtype, gradsync_watch* watch);
  int (*broadcast)(void* context, void* data, size_t bytes, int root, gradsync_watch* watch);
  /** A bitwise OR over the ranks, in place. */
  int (*combine_bits)(void* context, uint64_t* words, size_t count, gradsync_watch* watch);

  /** Optional, all three or none. Sharding and the narrow wires need them. The first sums this
   * rank's slice, and the second copies each slice from its owner, both in place. The third fills
   * `receive` with this rank's slice of each rank's `send`, in rank order. */
  int (*reduce_scatter)(void* context, void* data, const size_t* bounds, int dtype,
                        gradsync_watch* watch);
  int (*all_gather)(void* context, void* data, const size_t* bounds, int dtype,
                    gradsync_watch* watch);
  int (*all_to_all)(void* context, const void* send, const size_t* bounds, void* receive, int dtype,
                    gradsync_watch* watch);

  /** Optional. Tells the peers that this rank has failed, without blocking. */
  void (*abort)(void* context, const char* reason);
  /** Optional. Called once the backend and its reducer are both destroyed. */
  void (*destroy)(void* context);
} gradsync_callbacks;

gradsync_status gradsync_backend_callbacks(const gradsync_callbacks* callbacks,
                                           gradsync_backend** backend);

/* ---- Describing a model ---- */

/** The parameters and metrics that a reducer is built from. It may be destroyed after that. */
typedef struct gradsync_model gradsync_model;

gradsync_status gradsync_model_create(gradsync_model** model);
void gradsync_model_destroy(gradsync_model* model);

typedef struct gradsync_parameter {
  size_t struct_size;
  const char* name; /**< Unique, and the same on every rank. */
  const int64_t* shape;
  size_t dimensions;
  int dtype;
  int frozen;
  void* data;     /**< The values. Only optimizers and the collectives on them need them. */
  void* gradient; /**< The caller's own zeroed gradient memory, of the accumulation type. */
  /** If nonzero, the gradient lies `block_offset` elements into `gradsync_block`. */
  int64_t in_block;
  size_t block_offset;
} gradsync_parameter;

/** Add parameters in the order of forward. Ids count from 0, and `id` may be NULL. */
gradsync_status gradsync_model_add(gradsync_model* model, const gradsync_parameter* parameter,
                                   size_t* id);
/** Adds one slice of a tensor whose first dimension is the layer, as a parameter of its own. */
gradsync_status gradsync_model_add_layer(gradsync_model* model, const gradsync_parameter* stacked,
                                         size_t layer, size_t* id);
/** The next bucket, for `GRADSYNC_BUCKETS_BY_GROUP`. */
gradsync_status gradsync_model_add_group(gradsync_model* model, const size_t* ids, size_t count);

/** How the ranks' numbers become one. */
enum { GRADSYNC_SUM = 0, GRADSYNC_MEAN = 1, GRADSYNC_MIN = 2, GRADSYNC_MAX = 3 };
/** A number that travels with each step's record. Indices count from 0, and `index` may be NULL. */
gradsync_status gradsync_model_add_metric(gradsync_model* model, const char* name, int combine,
                                          size_t* index);

/* ---- The reducer ---- */

enum {
  GRADSYNC_BUCKETS_BY_SIZE = 0,
  GRADSYNC_BUCKETS_BY_ARRIVAL = 1,
  GRADSYNC_BUCKETS_BY_GROUP = 2
};
enum { GRADSYNC_SHARDS_NONE = 0, GRADSYNC_SHARDS_BALANCED = 1, GRADSYNC_SHARDS_EVEN = 2 };
enum {
  GRADSYNC_WIRE_PLAIN = 0,
  GRADSYNC_WIRE_BF16 = 1,
  GRADSYNC_WIRE_FP16 = 2,
  GRADSYNC_WIRE_INT8 = 3
};
enum { GRADSYNC_UNUSED_KEEP_ABSENT = 0, GRADSYNC_UNUSED_ZERO_FILL = 1, GRADSYNC_UNUSED_FORBID = 2 };
enum { GRADSYNC_REDUCE_MEAN = 0, GRADSYNC_REDUCE_WEIGHTED_MEAN = 1, GRADSYNC_REDUCE_SUM = 2 };

typedef struct gradsync_options {
  size_t struct_size;
  int buckets;
  int shards;
  size_t bucket_bytes;       /**< The default is 25 MiB. */
  size_t first_bucket_bytes; /**< The default is 1 MiB. */
  int main_grad;             /**< Nonzero to sum fp16 and bf16 gradients in fp32. */
  int wire;
  int unused;
  int reduction;
  /** Steps after which a parameter that no rank uses is logged. The default is 100; -1 is never. */
  int64_t warn_unused_after;
  int manual_launch;        /**< Nonzero: buckets leave only in the launch calls and at the end. */
  int broadcast_parameters; /**< Nonzero to start from rank 0's values. */
  uint64_t check_replicas_every;
  size_t block_elements; /**< The block's length, if it has padding at its end. */
  int64_t trace;         /**< Nonzero to record events for `gradsync_trace_json`. */

  double deadline_seconds;      /**< For each collective. The default is 600. */
  double stall_warning_seconds; /**< The default is half the deadline, and at most 60. */
  /** Receives warnings, on any thread. By default they go to standard error. */
  void (*log)(void* context, const char* message);
  /** Polled while the caller waits. A nonzero result aborts the group: for Ctrl-C. */
  int (*interrupted)(void* context);
  void* context; /**< For those two. */
} gradsync_options;

/** Contributions and hints may come from several threads at once. The other calls come from one
 * thread at a time. */
typedef struct gradsync_reducer gradsync_reducer;

/** Collective. A NULL model is an empty one, which is enough for the small collectives. On failure
 * `*reducer` is NULL, as with the other handles. */
gradsync_status gradsync_reducer_create(gradsync_backend* backend, const gradsync_model* model,
                                        const gradsync_options* options,
                                        gradsync_reducer** reducer);
/** It does not wait for the peers. Those that still need this rank get `GRADSYNC_ERROR_PEER`. */
void gradsync_reducer_destroy(gradsync_reducer* reducer);

/** -1 for NULL. */
int gradsync_rank(const gradsync_reducer* reducer);
int gradsync_size(const gradsync_reducer* reducer);
/** Valid while the reducer lives. NULL for an id past the last. */
const char* gradsync_parameter_name(const gradsync_reducer* reducer, size_t id);

/** Contiguous elements in the reducer's memory. */
typedef struct gradsync_view {
  size_t struct_size;
  void* data;
  size_t count;
  int dtype;
  int on_gpu;
} gradsync_view;

/* ---- The three ways in ---- */

/** Hands over one contribution, of the parameter's type or its accumulation type, in the backend's
 * kind of memory. It is only read: at once on the host, and on `stream` on a GPU. */
gradsync_status gradsync_add(gradsync_reducer* reducer, size_t id, const void* gradient,
                             size_t count, int dtype, void* stream);
/** The same, but a GPU may batch the copy with others. The gradient must not change until
 * `release(context)`, which is called once, on any thread, even if this call fails. It must not
 * call gradsync. */
gradsync_status gradsync_add_owned(gradsync_reducer* reducer, size_t id, const void* gradient,
                                   size_t count, int dtype, void* stream,
                                   void (*release)(void* context), void* context);

/** Memory on loan for one contribution. */
typedef struct gradsync_slot {
  size_t struct_size;
  void* data;
  size_t count;
  int dtype;
  int overwrite; /**< Nonzero: overwrite every element. Zero: add to them. */
  int64_t late;  /**< Nonzero if the bucket has left, so that this is a side buffer. */
  size_t id;
  uint64_t ticket; /**< gradsync's own. */
} gradsync_slot;

/** The parameter's bucket waits until the slot is committed or dropped. */
gradsync_status gradsync_slot_open(gradsync_reducer* reducer, size_t id, void* stream,
                                   gradsync_slot* slot);
/** The write is complete, or is queued on the slot's stream. */
gradsync_status gradsync_slot_commit(gradsync_reducer* reducer, const gradsync_slot* slot);
/** The slot contributes nothing. If it was added to, abandon the step. */
gradsync_status gradsync_slot_drop(gradsync_reducer* reducer, const gradsync_slot* slot);

/** The flat gradient block of the parameters with `in_block`: zeroed, of the accumulation type, and
 * at one address while the reducer lives. Each of them is a stable place. It is a usage error if
 * there is none. */
gradsync_status gradsync_block(const gradsync_reducer* reducer, gradsync_view* block);
/** Makes another parameter's gradient memory a stable place, for kernels that only add. */
gradsync_status gradsync_place(gradsync_reducer* reducer, size_t id, void* stream,
                               gradsync_view* place);
/** A stable place gets nothing more in this step. Its bucket may leave. */
gradsync_status gradsync_declare_final(gradsync_reducer* reducer, size_t id, void* stream);

/* ---- In a step ---- */

/** Hints: the parameter gets this many contributions in this step, or none. */
gradsync_status gradsync_expect(gradsync_reducer* reducer, size_t id, uint32_t arrivals);
gradsync_status gradsync_skip(gradsync_reducer* reducer, size_t id);
/** While on, nothing is launched: for every micro-batch but the last. */
gradsync_status gradsync_set_accumulating(gradsync_reducer* reducer, int on);
/** Launches the first `buckets` of the plan, or those that the forecast allows. */
gradsync_status gradsync_launch(gradsync_reducer* reducer, size_t buckets);
gradsync_status gradsync_launch_ready(gradsync_reducer* reducer);
/** Whether a contribution would now be late. */
gradsync_status gradsync_launched(const gradsync_reducer* reducer, size_t id, int* launched);
/** These two come before the step's first launch. Only the loss scale stays in force. */
gradsync_status gradsync_set_weight(gradsync_reducer* reducer, double weight);
gradsync_status gradsync_set_loss_scale(gradsync_reducer* reducer, double scale);
/** A number that the ranks must agree on in this step. */
gradsync_status gradsync_set_tag(gradsync_reducer* reducer, uint64_t tag);
gradsync_status gradsync_set_metric(gradsync_reducer* reducer, size_t index, double value);
/** Takes effect when the step ends. */
gradsync_status gradsync_set_frozen(gradsync_reducer* reducer, size_t id, int frozen);

/* ---- Ending a step. All are collective. ---- */

/** The gradients are then ready for the host, or for work that is queued on `stream`. */
gradsync_status gradsync_finish(gradsync_reducer* reducer, void* stream);
/** Every rank drops the step. */
gradsync_status gradsync_abandon(gradsync_reducer* reducer, void* stream);

/** The first halves of those, which `gradsync_wait` completes. With several reducers, start all
 * before waiting on any. */
gradsync_status gradsync_start_finish(gradsync_reducer* reducer, void* stream);
gradsync_status gradsync_start_abandon(gradsync_reducer* reducer, void* stream);
/** The first half of a step for a rank that is out of data. It is left out of the mean, or with
 * `as_zeros` counts as zeros. */
gradsync_status gradsync_start_joined(gradsync_reducer* reducer, int as_zeros, void* stream);
gradsync_status gradsync_wait(gradsync_reducer* reducer, void* stream);

/* ---- Between steps ---- */

/** The result: if sharded, this rank's shard. Its `data` is NULL if there is no gradient. */
gradsync_status gradsync_gradient(const gradsync_reducer* reducer, size_t id,
                                  gradsync_view* gradient);
/** The elements of a parameter whose gradient this rank gets. */
gradsync_status gradsync_shard(const gradsync_reducer* reducer, size_t id, size_t* offset,
                               size_t* count);
/** The norm before clipping. If it is not finite, skip the optimizer. It waits for a GPU. */
gradsync_status gradsync_norm(gradsync_reducer* reducer, void* stream, double* norm);
/** Its square, as one fp64 in the backend's memory, with no wait. */
gradsync_status gradsync_squared_norm(gradsync_reducer* reducer, void* stream,
                                      gradsync_view* squared);
/** Once a step: scales the gradients down to `max_norm`, if their norm is finite and larger. */
gradsync_status gradsync_clip(gradsync_reducer* reducer, double max_norm, void* stream);
/** Drops the gradients, or one, and zeroes stable places. */
gradsync_status gradsync_clear(gradsync_reducer* reducer, void* stream);
gradsync_status gradsync_clear_one(gradsync_reducer* reducer, size_t id, void* stream);
/** Drops them, for a caller that does its own zeroing. */
gradsync_status gradsync_assume_cleared(gradsync_reducer* reducer, void* stream);
/** Waits until the GPU has completed the last step, and fails if that did. */
gradsync_status gradsync_synchronize(gradsync_reducer* reducer);

/** What this rank's reducer carries into the next step, such as residuals, for a checkpoint. The
 * bytes are on the host, and valid until the next save or the reducer's end. */
gradsync_status gradsync_save_state(gradsync_reducer* reducer, void* stream, const void** saved,
                                    size_t* bytes);
/** Collective: goes on from each rank's own bytes, and clears the gradients. With
 * `replicated_only` any rank's bytes will do, for any number of ranks, and residuals start at 0. */
gradsync_status gradsync_restore_state(gradsync_reducer* reducer, const void* saved, size_t bytes,
                                       int replicated_only, void* stream);

/** Collectives on the parameters' values. */
gradsync_status gradsync_broadcast_parameters(gradsync_reducer* reducer, int root, void* stream);
gradsync_status gradsync_all_gather_parameters(gradsync_reducer* reducer, void* stream);
gradsync_status gradsync_check_replicas(gradsync_reducer* reducer, void* stream);

/** Small collectives, on host memory. */
gradsync_status gradsync_all_reduce(gradsync_reducer* reducer, double* values, size_t count,
                                    int combine);
gradsync_status gradsync_broadcast(gradsync_reducer* reducer, void* data, size_t bytes, int root);
gradsync_status gradsync_barrier(gradsync_reducer* reducer);

/* ---- The sharded optimizer ---- */

/** Updates the shards that this rank owns, keeps their state and fp32 master weights, and gathers
 * the new values. Its calls come between the reducer's steps, from one thread at a time. */
typedef struct gradsync_optimizer gradsync_optimizer;

typedef struct gradsync_adamw_options {
  size_t struct_size;
  double beta1;   /**< The default is 0.9. For both, -1 stands for 0. */
  double beta2;   /**< The default is 0.999. */
  double epsilon; /**< The default is 1e-8. */
  double weight_decay;
  const double* weight_decays; /**< Optional: one for each parameter, in place of that. */
  const double* rate_scales;   /**< Optional: each parameter's factor for the learning rate. */
  size_t parameter_count;      /**< The length of those two. */
} gradsync_adamw_options;

/** Collective: a fused AdamW, on the host or the GPU. The parameters need their `data`. */
gradsync_status gradsync_optimizer_adamw(gradsync_reducer* reducer,
                                         const gradsync_adamw_options* options, void* stream,
                                         gradsync_optimizer** optimizer);

/** This rank's shard of one parameter. Each array has `count` elements in the backend's memory. */
typedef struct gradsync_shard_update {
  size_t struct_size;
  size_t id;
  size_t offset; /**< In the parameter. */
  size_t count;
  const void* gradient; /**< Unless the rule is fused, it is clipped and has no loss scale. */
  void* weights;        /**< What to update: the values, or a 16-bit parameter's master weights. */
  void* values;         /**< The 16-bit values, for a fused rule, or NULL. */
  void* const* state;   /**< One array for each name, of the type of `weights`, at first zeros. */
  int gradient_dtype;
  int weights_dtype;
  int parameter_dtype;
  int last_in_bucket; /**< Nonzero: shards that were put off for one launch must be queued now. */
  uint64_t step;      /**< This update's number for this parameter, from 1. 0 if fused on a GPU. */
  const double* device_step;  /**< The same in the backend's memory, for any rule. */
  const double* squared_norm; /**< There too: before clipping, and with `loss_scale`. */
  double learning_rate;
  double max_norm;
  double loss_scale;
  void* stream;
} gradsync_shard_update;

typedef struct gradsync_rule {
  size_t struct_size;
  const char* const* state_names; /**< Of the arrays that it keeps for each shard. */
  size_t state_count;
  /** Called on the thread of `gradsync_optimizer_step`. A nonzero result fails the reducer. */
  int (*update)(void* context, const gradsync_shard_update* shard);
  void* context;
  /** Nonzero if it checks the norm, unscales, clips and writes `values` itself, as
   * docs/sharded-optimizer.md says. The host then does not wait for a GPU. */
  int64_t fused;
} gradsync_rule;

/** Collective: an optimizer with the caller's update. */
gradsync_status gradsync_optimizer_create(gradsync_reducer* reducer, const gradsync_rule* rule,
                                          void* stream, gradsync_optimizer** optimizer);
/** Before or after its reducer, whose memory it keeps alive. */
void gradsync_optimizer_destroy(gradsync_optimizer* optimizer);

/** They must be the same on every rank. */
typedef struct gradsync_update_options {
  size_t struct_size;
  double learning_rate;
  double max_norm;   /**< If positive, the gradients are clipped to this norm. */
  double loss_scale; /**< One that `gradsync_set_loss_scale` was not told of. The default is 1. */
} gradsync_update_options;

/** Collective, once between the finish and the clear: updates each parameter that has a gradient.
 * A step that was not reduced, or is not finite, changes nothing. `options` is not NULL. */
gradsync_status gradsync_optimizer_step(gradsync_optimizer* optimizer,
                                        const gradsync_update_options* options, void* stream);

/** How often a parameter has been updated. It waits for a GPU. */
gradsync_status gradsync_optimizer_step_count(gradsync_optimizer* optimizer, size_t id,
                                              void* stream, uint64_t* count);
/** This rank's shard of one of the rule's arrays, or of "master". Its `data` may be NULL. */
gradsync_status gradsync_optimizer_state(gradsync_optimizer* optimizer, size_t id, const char* name,
                                         void* stream, gradsync_view* state);
/** This rank's part of the state, by parameter name and element range. The bytes are on the host,
 * and valid until the next save or the optimizer's end. */
gradsync_status gradsync_optimizer_save(gradsync_optimizer* optimizer, void* stream,
                                        const void** saved, size_t* bytes);
/** Collective: goes on from the `count` parts of a save by any number of ranks. */
gradsync_status gradsync_optimizer_load(gradsync_optimizer* optimizer, const void* const* parts,
                                        const size_t* bytes, size_t count, void* stream);

/* ---- The report of the last step ---- */

enum {
  GRADSYNC_OUTCOME_REDUCED = 0, /**< Only this one leaves gradients. */
  GRADSYNC_OUTCOME_NO_WEIGHT = 1,
  GRADSYNC_OUTCOME_ABANDONED = 2,
  GRADSYNC_OUTCOME_ALL_JOINED = 3,
  GRADSYNC_OUTCOME_REJECTED = 4
};

/** Its arrays are valid until the next step ends. */
typedef struct gradsync_report {
  size_t struct_size;
  uint64_t step;
  int outcome;
  int replanned;
  double total_weight;
  size_t bytes_sent;
  double exposed_seconds; /**< From the start of the finish until the gradients were ready. */
  double hidden_seconds;  /**< Exchanges that ran before it. */
  double waited_seconds;  /**< The part of the exposed time that went on waiting for a peer. */
  const size_t* unused;   /**< Ids that no rank used. */
  size_t unused_count;
  const size_t* late; /**< Ids that missed their bucket, and were repaired. */
  size_t late_count;
  const int* abandoned_by;
  size_t abandoned_count;
  const int* joined;
  size_t joined_count;
  size_t bucket_count;
  int64_t last_rank_with_data; /**< A rank to broadcast from, once all have joined. */
} gradsync_report;

typedef struct gradsync_bucket_report {
  size_t struct_size;
  size_t bytes_sent;
  double seconds;
  int64_t overlapped; /**< Nonzero if it left before the finish. */
  int64_t held_by;    /**< The id that it waited for last, or -1. */
} gradsync_bucket_report;

gradsync_status gradsync_get_report(const gradsync_reducer* reducer, gradsync_report* report);
gradsync_status gradsync_get_bucket(const gradsync_reducer* reducer, size_t index,
                                    gradsync_bucket_report* bucket);
/** Over the ranks that set it. If none did, it is NaN, and `*given`, which may be NULL, is 0. */
gradsync_status gradsync_get_metric(const gradsync_reducer* reducer, size_t index, double* value,
                                    int* given);
/** The report in words, and the trace for Perfetto. A text is valid until either is called again.
 */
gradsync_status gradsync_explain(gradsync_reducer* reducer, const char** text);
gradsync_status gradsync_trace_json(gradsync_reducer* reducer, const char** json);

/* ---- Losing ranks, and taking them in. docs/losing-ranks.md has the rules. ---- */

/** The way into a job that starts when ranks 0 to `size - 1` have come. Threads may share one, and
 * it may be destroyed once their `gradsync_elastic`s are built. */
typedef struct gradsync_elastic_group gradsync_elastic_group;

/** For threads of the caller's. A rank counts as dead once its `gradsync_elastic` is destroyed. */
gradsync_status gradsync_elastic_threads(int size, gradsync_elastic_group** group);
/** For processes, over Gloo, and with `shared_memory` over that within a host. All ranks must see
 * `folder`, which serves one job at a time. `network_interface` may be NULL. */
gradsync_status gradsync_elastic_gloo(int size, const char* folder, const char* network_interface,
                                      int shared_memory, gradsync_elastic_group** group);
void gradsync_elastic_group_destroy(gradsync_elastic_group* group);

/** Memory that is equal on all ranks between two steps, such as an optimizer's moments. A rank that
 * joins gets it from a live one. It must stay where it is. `gradsync_reducer_create` ignores it. */
gradsync_status gradsync_model_add_state(gradsync_model* model, const char* name,
                                         const gradsync_view* values);

/** The job's ranks since their last change. They keep their original numbers, and ascend. The
 * arrays are valid until the next change. */
typedef struct gradsync_membership {
  size_t struct_size;
  uint64_t generation; /**< It rises with each change. */
  uint64_t step;       /**< The first step of these ranks. */
  const int* ranks;
  size_t rank_count;
  const int* lost;
  size_t lost_count;
  const int* joined;
  size_t joined_count;
} gradsync_membership;

/** The callbacks run on the calling thread, and must not use the handle or its reducer. */
typedef struct gradsync_elastic_options {
  size_t struct_size;
  int rank;      /**< One that joins a running job may be the group's `size` or above. */
  int min_ranks; /**< With fewer the job stops. The default is 1. */
  /** Nonzero if it replaces a process that has ended: if the job has finished meanwhile, it
   * then waits 10 s at most for a new one. */
  int64_t restarted;
  uint64_t first_step; /**< Of a new job that starts from a checkpoint. Rank 0's counts. */
  /** For NCCL on the calling thread's current GPU, with none of `host`, `communicator` and
   * `id_file` set. NULL for host memory. */
  const gradsync_nccl_options* nccl;
  /** Both or neither, for state of no fixed size: a live rank's `save` gives a newcomer's `load`
   * its bytes, which are copied when it returns. A nonzero result ends this rank's membership. */
  int (*save)(void* context, const void** saved, size_t* bytes);
  int (*load)(void* context, const void* saved, size_t bytes);
  /** Called on every member after each change, and for its first membership. */
  void (*on_change)(void* context, const gradsync_membership* membership);
  void* context; /**< For those three. */
} gradsync_elastic_options;

/** A reducer whose job goes on when a rank is lost. Its calls come from one thread at a time. After
 * an error that ends its membership, those that begin or end a step return the same error. */
typedef struct gradsync_elastic gradsync_elastic;

/** Waits until all ranks have come, or until a running job has admitted this one and has given it
 * its state. The parameters need their `data`. `elastic_options` is not NULL. */
gradsync_status gradsync_elastic_create(const gradsync_elastic_group* group,
                                        const gradsync_model* model,
                                        const gradsync_options* options,
                                        const gradsync_elastic_options* elastic_options,
                                        gradsync_elastic** elastic);
/** Leaves the job, which goes on without this rank. */
void gradsync_elastic_destroy(gradsync_elastic* elastic);

/** For contributions and gradients, until `elastic` is destroyed. NULL for NULL. It refuses to end
 * a step, and destroying it does nothing. Each change of membership voids the pointers that it has
 * given out, the block's included, and the places of `gradsync_place`. */
gradsync_reducer* gradsync_elastic_reducer(gradsync_elastic* elastic);
gradsync_status gradsync_elastic_membership(const gradsync_elastic* elastic,
                                            gradsync_membership* membership);

/** At the top of each iteration, with the last update queued on `stream`, the gradients cleared and
 * nothing set for the step: admits the ranks that wait to join, and gives the step's number. */
gradsync_status gradsync_elastic_begin_step(gradsync_elastic* elastic, void* stream,
                                            uint64_t* step);
/** Like `gradsync_finish`, but it waits for a GPU and for the ranks to agree that the step counts.
 * `*has_gradients` is the same on every survivor, and 0 for a step that a lost rank has cost. */
gradsync_status gradsync_elastic_finish(gradsync_elastic* elastic, void* stream,
                                        int* has_gradients);
gradsync_status gradsync_elastic_abandon(gradsync_elastic* elastic, void* stream);

/* NOLINTEND(modernize-use-using) */

#ifdef __cplusplus
}
#endif

#endif /* GRADSYNC_C_API_H */

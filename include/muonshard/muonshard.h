/* muonshard: the Muon optimizer, sharded over ranks.
 *
 * A trainer joins a world, describes the pieces of the parameters that it holds, and steps. Each
 * matrix has one owner, which orthogonalizes it. Its momentum is kept by the ranks that hold the
 * weight, in memory of theirs (see muon_piece), or else by the owner.
 *
 * A function marked "Collective" is called by every trainer of the world, in the same order. A bad
 * argument on one rank makes it fail on all of them, with the same message and nothing changed.
 * Threads that call on one world take turns, and must do so in one order on all ranks. The library
 * never exits, aborts or prints. Zero is the default of every field unless its comment says
 * otherwise. */
#ifndef MUONSHARD_MUONSHARD_H
#define MUONSHARD_MUONSHARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MUON_API __attribute__((visibility("default")))

/* ---- Limits and errors ---- */

#define MUON_MAX_DIMS 5
#define MUON_MAX_NAME_BYTES 1024
#define MUON_MAX_BLOCKS 4096          /* in one split */
#define MUON_MAX_STEPS 99             /* of Newton-Schulz */
#define MUON_MAX_SHORT_SIDE 65536     /* of a matrix */
#define MUON_MAX_LONG_SIDE (1 << 24)  /* of a matrix */
#define MUON_MAX_ELEMENTS (1LL << 40) /* of a parameter */
#define MUON_MAX_MATRICES (1 << 22)   /* of an optimizer */
#define MUON_MAX_PIECES (1 << 20)     /* on one rank */
#define MUON_MAX_RANKS (1 << 17)

typedef enum muon_status {
  MUON_OK,
  MUON_ERROR_ARGUMENT,  /* a value is wrong or past a limit */
  MUON_ERROR_MISMATCH,  /* ranks differ in version, settings, descriptions, gradients or calls */
  MUON_ERROR_STATE,     /* the call is out of order, or an earlier fault forbids it */
  MUON_ERROR_MEMORY,    /* an allocation failed */
  MUON_ERROR_DEVICE,    /* a GPU or a numerical library failed or is missing */
  MUON_ERROR_TRANSPORT, /* MPI, NCCL or the caller's link failed or is missing */
  MUON_ERROR_TIMEOUT,   /* a rank missed the deadline */
  MUON_ERROR_FILE       /* a file cannot be read or written, or is damaged */
} muon_status;

/* The cause of this thread's latest error. It lasts until the thread's next call. */
MUON_API const char *muon_last_error(void);
MUON_API const char *muon_version(void);

/* ---- Worlds ---- */

typedef struct muon_world muon_world;

typedef struct muon_world_options {
  bool service;       /* this rank will call muon_serve() instead of training */
  int64_t timeout_ms; /* deadline of collective calls; 0: MUONSHARD_TIMEOUT_MS, or 30 minutes */
} muon_world_options;

typedef struct muon_world_info {
  int32_t rank; /* trainers come first, then service ranks */
  int32_t trainers;
  int32_t services;
  int32_t local_rank;     /* among this node's ranks of the same role */
  int32_t local_trainers; /* on this node */
} muon_world_info;

/* Collective, service ranks included. Under mpirun or srun, joins all launched ranks, and
 * initializes MPI unless the caller has. Anywhere else, makes a world of one. `options` may be
 * NULL. muonshard/mpi.h builds a world from a communicator. */
MUON_API muon_status muon_world_create(const muon_world_options *options, muon_world **world);

#define MUON_LINK_SLOTS 7

typedef struct muon_message {
  void *data;
  int64_t bytes; /* never 0 */
  int32_t peer;  /* never this rank */
  bool send;
  bool done; /* set by the link's wait() */
} muon_message;

/* Moves host memory between ranks for a framework that has its own processes, as torchrun does.
 * A slot has one batch in flight at most, with at most one send and one receive per peer. Messages
 * match in order within a slot, so the slot can serve as a tag. The array stays valid until all of
 * it is done. */
typedef struct muon_link {
  void *context;
  int32_t rank;
  int32_t size;
  /* Starts the messages and does not wait for peers. */
  muon_status (*post)(void *context, int32_t slot, muon_message *messages, int32_t count);
  /* Waits for the slot's batch and marks what has finished. Running out of time is no error: it
   * leaves messages unmarked. Only worlds with service ranks pass 0 (poll) or -1 (no limit),
   * and only those or watched worlds wait again for a batch. */
  muon_status (*wait)(void *context, int32_t slot, int64_t timeout_ms);
} muon_link;

/* Collective. The link is copied; its context must outlive the world. NULL: a world of one. */
MUON_API muon_status muon_world_create_linked(const muon_link *link,
                                              const muon_world_options *options,
                                              muon_world **world);

MUON_API muon_world_info muon_world_describe(const muon_world *world);

/* A wait for other ranks: for the peers of the messages that are not done. */
typedef struct muon_wait {
  const muon_message *messages;
  int32_t count;
  int64_t waited_ms;
  bool in_step; /* all ranks have agreed on a step, which giving up would leave half taken */
} muon_wait;

/* Returns whether to go on waiting. It must not call the library. */
typedef bool (*muon_watcher)(void *context, const muon_wait *wait);

/* Has `watcher` called five times a second while this rank waits on the world's link, so that it
 * can report the wait or answer a signal. If it gives up, the call fails with MUON_ERROR_TRANSPORT
 * and the world is lost, as after a deadline. Call this before the world has optimizers. */
MUON_API muon_status muon_world_watch(muon_world *world, muon_watcher watcher, void *context);

/* Collective. Concatenates `bytes` of host memory from each trainer into `all`, in rank order.
 * It is meant for small values: a loss, an address, a request to stop. */
MUON_API muon_status muon_world_allgather(muon_world *world, const void *mine, int64_t bytes,
                                          void *all);

/* Collective. Destroys the optimizers that remain, lets the service ranks exit, and finalizes MPI
 * if the world initialized it. Accepts NULL. A trainer that fails alone should skip this call and
 * exit with a nonzero status, which makes the launcher end the job. */
MUON_API muon_status muon_world_destroy(muon_world *world);

/* Destroys this rank's part of a linked world without service ranks, and its optimizers, with no
 * word to the other ranks. It suits a garbage collector, which runs at another time on each. */
MUON_API muon_status muon_world_release(muon_world *world);

/* Leaves muon_world_destroy() to the process's exit, and skips it unless the exit status is 0. No
 * allocator or watcher is called by then, which suits interpreters that shut down first. */
MUON_API muon_status muon_world_destroy_at_exit(muon_world *world);

/* ---- Parameters and pieces ---- */

typedef enum muon_dtype { MUON_F32, MUON_BF16, MUON_F16 } muon_dtype;

typedef enum muon_method {
  MUON_METHOD_AUTO, /* the fastest that keeps the accuracy band, from shapes, counts and device */
  MUON_METHOD_GRAM_NS,
  MUON_METHOD_GRAM_RATIONAL,
  MUON_METHOD_STREAMING_POWER,
  MUON_METHOD_NEWTON_SCHULZ
} muon_method;

/* What streaming_power makes of a singular value s of the matrix scaled to Frobenius norm 1. */
typedef enum muon_spectral {
  MUON_SPECTRAL_SIGN, /* 1: Muon */
  MUON_SPECTRAL_CLIP, /* min(s / argument, 1) */
  MUON_SPECTRAL_POWER /* s to the power of argument */
} muon_spectral;

/* Under MUON_METHOD_AUTO, an option that belongs to one method selects that method. */
typedef struct muon_method_options {
  muon_method method;
  int32_t steps;             /* of Newton-Schulz; 0: one per triple. The last triple repeats. */
  int32_t coefficient_count; /* triples (a, b, c); 0: Polar Express */
  const float *coefficients;
  /* gram_rational: how far from 1 a singular value above `floor` may end up. It is at least 0.001;
   * 0: the default band, or 0.01 under a floor below 1.25e-3. */
  float tolerance;
  muon_spectral spectral;
  float spectral_argument;
  double floor; /* gram_rational: as a share of the Frobenius norm; at least 2e-5; 0: 1.25e-3 */
} muon_method_options;

/* The method's name, or NULL past the last one. */
MUON_API const char *muon_method_name(muon_method method);
MUON_API muon_status muon_method_parse(const char *name, muon_method *method);

typedef enum muon_cut {
  MUON_CUT_DEFAULT, /* two dimensions are a matrix, three a stack of matrices */
  MUON_CUT_STACK,   /* every dimension before the last two indexes a stack */
  MUON_CUT_FLATTEN, /* one matrix, [first dimension, all the others], as for a convolution */
  MUON_CUT_PASSIVE  /* no matrices: counted in the verdict, averaged if partial, never updated */
} muon_cut;

typedef enum muon_scale {
  MUON_SCALE_ORIGINAL,        /* sqrt(max(1, outputs / inputs)) */
  MUON_SCALE_MATCH_RMS_ADAMW, /* update_rms sqrt(max(outputs, inputs)) */
  MUON_SCALE_SPECTRAL,        /* sqrt(outputs / inputs) */
  MUON_SCALE_NONE
} muon_scale;

/* NorMuon divides each line of an update by the root of that line's running mean square, and then
 * restores the update's Frobenius norm. This says what the lines are. */
typedef enum muon_normalize {
  MUON_NORMALIZE_NONE,
  MUON_NORMALIZE_ROWS,     /* one for each output, however the matrix is stored */
  MUON_NORMALIZE_LONG_SIDE /* one for each index of the long side; outputs on a tie */
} muon_normalize;

/* Cuts one side of each matrix into blocks that are orthogonalized apart. */
typedef struct muon_split {
  int32_t blocks;       /* 0 or 1: no split */
  int32_t axis;         /* of the matrix as stored: 0 cuts the rows, 1 the columns */
  const int64_t *sizes; /* of the blocks; NULL: equal blocks, or runs of 1 when interleaved */
  bool interleaved;     /* `sizes` are the lengths of runs, and the runs repeat along the axis */
} muon_split;

/* A whole parameter. Every rank that names it must describe it alike. */
typedef struct muon_parameter {
  const char *name; /* UTF-8 */
  int32_t dims;
  int64_t shape[MUON_MAX_DIMS];
  muon_dtype weight_type;
  muon_dtype gradient_type;
  muon_cut cut;
  muon_split split;
  bool transposed; /* stored as [inputs, outputs] */
  bool partial;    /* replicas hold different gradients, which the step averages */
  muon_scale scale;
  muon_method_options method;
  muon_dtype momentum_type; /* MUON_F32, or MUON_BF16, which is rounded stochastically */
  muon_normalize normalize;
  double normalize_beta; /* of the running mean; 0: 0.95 */
  double update_rms;     /* of MUON_SCALE_MATCH_RMS_ADAMW; 0: 0.2 */
  bool cautious; /* decays only the elements that the update, with any look-ahead, shrinks too */
  /* Each matrix keeps its Frobenius norm R, which must not be 0: it moves by lr R against the
   * update and is scaled back. There is no decay and no scale. With 16-bit weights R is rounded to
   * 9 bits. Holders take up to 2 more bytes an element. */
  bool hyperball;
} muon_parameter;

typedef struct muon_box {
  int64_t offset[MUON_MAX_DIMS];
  int64_t extent[MUON_MAX_DIMS];
} muon_box;

/* Memory that holds a box. Strides count elements; if all are 0, the box is dense and row-major.
 * So one value that is broadcast over a whole box cannot be described: pass a copy. */
typedef struct muon_tensor {
  void *data; /* the box's first element */
  int64_t strides[MUON_MAX_DIMS];
} muon_tensor;

/* The box of a parameter that this rank holds. Over all ranks, a parameter's pieces must cover it,
 * and any two are either disjoint or the same box (replicas). A piece may be empty, and a rank may
 * hold several pieces of one parameter. */
typedef struct muon_piece {
  muon_parameter parameter;
  bool whole; /* the piece is the whole parameter, and `box` is ignored */
  muon_box box;
  int32_t group;      /* index into this rank's muon_step_args.groups */
  muon_tensor weight; /* in the device's memory; unused for a passive parameter */
  /* A piece that brings a momentum has it on its holders: in the device's memory, for the same
   * box as the weight, with any strides, and zeros for a new run. The library never initializes it,
   * and uses it only within a step, a save or a load. Between those the caller may read, change,
   * move or free it; see muon_momentum_move(). A step that is skipped, or in which the parameter
   * has no gradient, leaves it alone, and replicas that start equal stay equal.
   *
   * Holders send the owner the Nesterov input instead of the gradient. From a GPU or with
   * `bf16_wire` it is fp16, scaled by a power of two; otherwise it is fp32, and the step's bits are
   * those of a momentum on the owner. A save of either placement loads into the other.
   *
   * A parameter's nonempty pieces all bring one or none does. Replicas with partial gradients
   * cannot, since their average exists only on the owner. It is unused for a passive parameter. */
  muon_tensor momentum;
  bool holds_momentum; /* as if it brought one, though `momentum.data` may be NULL for now */
  /* With `normalize`, a piece that holds its momentum may lend the running means too, on the same
   * terms: dense fp32, its part of MUON_FIELD_SECOND_MOMENT. It must be the whole parameter, or a
   * range of a stack's first dimension, and there must be no delay. Otherwise owners keep them. */
  float *second_moment;
  bool holds_second_moment;
} muon_piece;

/* ---- Optimizers ---- */

typedef struct muon_optimizer muon_optimizer;

typedef enum muon_device_kind {
  MUON_DEVICE_CPU,
  MUON_DEVICE_CUDA,
  MUON_DEVICE_CHECKING /* for tests: a slow CPU device that rounds where a GPU does */
} muon_device_kind;

typedef enum muon_transport {
  MUON_TRANSPORT_AUTO,  /* the world's link for host memory, NCCL for GPU memory */
  MUON_TRANSPORT_STAGED /* the world's link, through pinned host buffers */
} muon_transport;

typedef enum muon_policy {
  MUON_POLICY_BALANCED, /* weighs arithmetic, traffic, speeds and memory caps */
  MUON_POLICY_M2N,      /* longest first by short^2 x long; this and the rest are for comparison */
  MUON_POLICY_ROUND_ROBIN,
  MUON_POLICY_EQUAL_COUNTS /* the same number of each shape on every owner */
} muon_policy;

/* A source of device memory, aligned to 256 bytes on a GPU and 64 on the CPU. Steps never call it.
 */
typedef struct muon_allocator {
  void *context;
  void *(*allocate)(void *context, int64_t bytes); /* NULL on failure */
  void (*release)(void *context, void *memory);
} muon_allocator;

/* What one rank brings. Ranks may differ in all of it. */
typedef struct muon_resources {
  int32_t threads; /* 0: OMP_NUM_THREADS, or this rank's share of the node's processors */
  /* The CUDA ordinal, which a call may leave current on its thread. A service rank finds a free GPU
   * instead. */
  int32_t gpu;
  double speed;            /* of its arithmetic, relative to other owners; 0: 1 */
  int64_t state_cap_bytes; /* the most state that it may own; 0: no cap */
  muon_allocator allocator;
} muon_resources;

/* Start from MUON_CONFIG_INIT. Trainers must agree on all but `resources` and the paths. */
typedef struct muon_config {
  size_t size;
  muon_device_kind device;
  muon_resources resources;
  /* Cap on a rank's scratch memory. 0: 4 GiB on a GPU; on the CPU, room for a matrix per thread,
   * from 256 MiB to 4 GiB; and more if one matrix needs it. A stated cap that is too small for one
   * matrix is refused. */
  int64_t workspace_bytes;
  double max_grad_norm; /* 0: no clipping. INFINITY only measures the norm. */
  uint64_t seed;        /* of stochastic rounding */
  muon_transport transport;
  bool share_gpus; /* allows several ranks on one GPU */
  bool bf16_wire;  /* fp32 gradients of matrices travel as bf16, rounded stochastically */
  bool mixed;      /* beside service ranks, matrices that are whole on a trainer stay there */
  bool early;      /* gradients are sent to service ranks from muon_gradient_ready() */
  bool delay;      /* each update is applied by the following step */
  muon_policy policy;
  const char *profile_path; /* costs measured by `muonshard bench`; NULL: a formula */
  const char *trace_prefix; /* rank R writes PREFIX.R.json for Perfetto; NULL: MUONSHARD_TRACE */
  /* With `delay`, the weights run ahead by this many times the latest update that they have taken,
   * to stand in for the one that they lack. Each update then has the lr of the step that computed
   * it; with 0, that of the step that applies it. At most 4. A step without gradients applies what
   * waits and takes the look-ahead back. Owners take 2 more bytes an element. */
  double look_ahead;
  int64_t delay_after; /* the steps up to this count are not delayed */
} muon_config;

#define MUON_CONFIG_INIT                                                                           \
  { .size = sizeof(muon_config), .look_ahead = 1.5, .delay_after = 100 }

/* How the structs that can grow were laid out when the caller was compiled. They gain fields only
 * past their former size, and fields that a caller does not know count as zero. So does
 * muon_config, which carries its own size. */
typedef struct muon_sizes {
  size_t size; /* of this struct */
  size_t piece;
  size_t group;
  size_t step_args;
  size_t parameter;
  size_t method_options;
} muon_sizes;

/* Collective. Plans who owns what and allocates all that steps need. The descriptions are copied.
 * Later calls know a piece by its index in `pieces`. `config` may be NULL. */
MUON_API muon_status muon_optimizer_create(muon_world *world, const muon_config *config,
                                           const muon_piece *pieces, int64_t count,
                                           muon_optimizer **optimizer);

/* The symbol above takes the structs of version 0.1.0. The macro at the end calls this one
 * instead, and so must a binding from another language. */
MUON_API muon_status muon_optimizer_create_sized(muon_world *world, const muon_config *config,
                                                 const muon_piece *pieces, int64_t count,
                                                 const muon_sizes *sizes,
                                                 muon_optimizer **optimizer);

/* Collective, between steps. Plans again, for another config, other pieces or both: builds a new
 * plan, moves the state into it, and then drops the old one. It needs memory for both meanwhile.
 * After an error the optimizer goes on with the old plan, unless the world is lost.
 *
 * Parameters are matched by name, and must keep their shapes. New ones start afresh, and those that
 * are gone lose their state. A method's state is kept if the matrices are. A momentum that stays on
 * its holders is the caller's to bring; one that comes from owners is written into what the new
 * pieces lend, and one that goes to owners is read from what the old pieces lend. The step count,
 * the seed, the run, the trace and the counters go on. `stream` orders the new pieces' memory.
 *
 * With MUON_SAME_PIECES as `count`, on all trainers, the pieces stay as they are. A parameter keeps
 * its methods unless its options or its split change. Structs have the sizes that the optimizer was
 * created with. */
MUON_API muon_status muon_optimizer_replan(muon_optimizer *optimizer, const muon_config *config,
                                           const muon_piece *pieces, int64_t count, void *stream);
#define MUON_SAME_PIECES (-1)

typedef struct muon_rank_speed {
  double speed; /* of its arithmetic: 1 is a typical rank's, after threads and stated speeds */
  bool
      measured; /* false if it has done too little to tell; `speed` is then what the plan assumes */
  bool slow;    /* `speed` is below 0.75, by more than the noise */
} muon_rank_speed;

/* Collective, between steps. Finds each owner's speed from the latest 16 steps of this plan, of
 * which it needs 3. If work that follows those speeds would be a tenth shorter, it plans again as
 * muon_optimizer_replan() does with MUON_SAME_PIECES, and later plans keep the speeds. Otherwise
 * nothing moves. `speeds` gets one entry per rank, service ranks included, and `moved` the number
 * of matrices with a new owner. Either may be NULL. */
MUON_API muon_status muon_optimizer_rebalance(muon_optimizer *optimizer, muon_rank_speed *speeds,
                                              int64_t *moved, void *stream);

/* Collective. Accepts NULL. */
MUON_API muon_status muon_optimizer_destroy(muon_optimizer *optimizer);

/* Between steps: tells the optimizer that a piece's weight now lives elsewhere. */
MUON_API muon_status muon_piece_move(muon_optimizer *optimizer, int64_t piece,
                                     const muon_tensor *weight);

/* Between steps, on this rank alone, and cheap enough for every step: lends other memory as the
 * momentum of a piece that holds its own. With NULL data it lends none; a step is then refused if
 * the piece has a gradient or is partial, and so are saves and loads. */
MUON_API muon_status muon_momentum_move(muon_optimizer *optimizer, int64_t piece,
                                        const muon_tensor *momentum);

/* Likewise for muon_piece.second_moment. */
MUON_API muon_status muon_second_moment_move(muon_optimizer *optimizer, int64_t piece,
                                             float *second_moment);

/* Runs a service rank until the trainers destroy their world. It computes on the kind of device
 * that the trainers use, or on the CPU if `on_cpu`. `resources` may be NULL. */
MUON_API muon_status muon_serve(muon_world *world, const muon_resources *resources, bool on_cpu);

/* ---- Steps ---- */

/* These mean what they mean in torch.optim.Muon. Holders of one parameter must agree on them.
 * For a passive parameter they are only compared, and not even that if its piece's `group` is past
 * the step's groups. */
typedef struct muon_group {
  double lr;
  double weight_decay;
  double momentum;
  double eps; /* floors the norm only while a matrix's gradient is exactly zero */
  bool nesterov;
} muon_group;

#define MUON_GROUP_INIT                                                                            \
  { .lr = 1e-3, .weight_decay = 0.1, .momentum = 0.95, .eps = 1e-7, .nesterov = true }

typedef struct muon_gradient {
  muon_tensor tensor; /* `data` is NULL if this rank has no gradient for the piece */
  /* The memory holds no gradient. A piece of a passive, partial parameter that has none passes
   * this with a buffer, to receive the average of the others. */
  bool absent;
} muon_gradient;

typedef struct muon_step_args {
  const muon_group *groups;
  int32_t group_count;
  const muon_gradient *gradients; /* one per piece */
  double loss_scale;              /* the gradients are this many times too large; 0: 1 */
  bool skip;                      /* makes all ranks skip, whatever else they pass */
  /* The cudaStream_t that the work is ordered on. Here and in all other calls, a stream must last
   * until the optimizer is given another one or is destroyed. */
  void *stream;
  bool *active; /* optional output, one per piece: some rank has a gradient */
} muon_step_args;

typedef struct muon_verdict {
  bool skipped; /* a gradient was not finite: no weight and no state changes on any rank */
  /* The global norm, unscaled and before clipping. NaN if gradients are partial and
   * max_grad_norm is 0, since it would cost memory and a second round trip. */
  double grad_norm;
  /* Clipping and unscaling in one factor. Multiply passive gradients by it before use. */
  double gradient_scale;
} muon_verdict;

/* Collective. Reaches the verdict, averages passive partial gradients in place and starts the
 * transfers. The memory of weights, momenta and other gradients is borrowed until muon_step_end()
 * returns; the gradients of matrices are never written. Reduced replicas may differ by rounding: a
 * passive gradient is then overwritten with the first replica's, so that the caller's updates keep
 * the weights equal. `verdict` may be NULL. After an error no step is open. */
MUON_API muon_status muon_step_begin(muon_optimizer *optimizer, const muon_step_args *args,
                                     muon_verdict *verdict);

/* Collective. Finishes the step, skipped or not. On a GPU, work that is queued on the step's
 * stream afterwards sees the new weights and may overwrite the gradients. After a fault in
 * mid-step, the optimizer refuses steps, reads and saves until a checkpoint is loaded; a world of
 * several ranks is lost with it, so that takes a new one. */
MUON_API muon_status muon_step_end(muon_optimizer *optimizer);

/* Collective. muon_step_begin(), then muon_step_end(). */
MUON_API muon_status muon_step(muon_optimizer *optimizer, const muon_step_args *args,
                               muon_verdict *verdict);

/* With config.early: hands over a gradient that is final, and never waits for another rank.
 * Gradients leave in about the reverse order of the pieces. The next muon_step_begin() must be
 * given the same memory, unchanged, and must be this world's next collective call. Several CUDA
 * trainers need MUON_TRANSPORT_STAGED for this. */
MUON_API muon_status muon_gradient_ready(muon_optimizer *optimizer, int64_t piece,
                                         const muon_tensor *gradient, void *stream);

/* New values for a box of a passive parameter's 16-bit weight. Both are in the device's memory. */
typedef struct muon_rounding {
  int64_t piece; /* any piece of the parameter */
  muon_box box;
  int64_t step; /* a number that differs from one update of the parameter to the next */
  muon_dtype type;
  muon_tensor value; /* fp32 */
  muon_tensor weight;
} muon_rounding;

/* Rounds each value stochastically into its weight, as a step does for matrices, so that updates
 * below a weight's last bit are not lost. The bits depend on the seed, the name, `step` and the
 * place in the whole parameter alone, so replicas stay equal. A step may be open. */
MUON_API muon_status muon_weights_round(muon_optimizer *optimizer, const muon_rounding *items,
                                        int64_t count, void *stream);

/* ---- State ---- */

typedef enum muon_field {
  MUON_FIELD_MOMENTUM,        /* the parameter's shape; unless its holders have it */
  MUON_FIELD_DELAYED_UPDATE,  /* the parameter's shape; with config.delay */
  MUON_FIELD_BASIS,           /* [matrices in the stack, n, n], n the short side; streaming_power */
  MUON_FIELD_SINGULAR_VALUES, /* [matrices in the stack, n], of the latest normalized input */
  MUON_FIELD_SECOND_MOMENT,   /* [matrices in the stack, lines of all blocks]; with `normalize` */
  MUON_FIELD_LOOK_AHEAD /* the parameter's shape: the part of the delayed update to take back */
} muon_field;

/* The field's name, or NULL past the last one. */
MUON_API const char *muon_field_name(muon_field field);

typedef enum muon_placement {
  MUON_PLACEMENT_NONE,
  MUON_PLACEMENT_OWNERS,
  MUON_PLACEMENT_HOLDERS
} muon_placement;

typedef struct muon_field_info {
  muon_placement placement; /* MUON_PLACEMENT_NONE: this parameter has no such field */
  muon_dtype type;          /* as it is kept */
  bool per_block;           /* each block of a split has its own */
  int32_t dims;
  int64_t shape[MUON_MAX_DIMS];
} muon_field_info;

/* Says what state a parameter has. muon_state_read() and muon_state_write() reach what is on
 * owners. */
MUON_API muon_status muon_field_describe(const muon_optimizer *optimizer, const char *name,
                                         muon_field field, int32_t block, muon_field_info *info);

/* A box of one parameter's state, as fp32 in the caller's memory. */
typedef struct muon_state_box {
  const char *name;
  muon_field field;
  int32_t block; /* of the split, for a basis or singular values */
  bool whole;    /* the whole field; `box` is ignored */
  muon_box box;
  muon_tensor tensor; /* in the device's memory */
} muon_state_box;

/* Collective. Each trainer lists any boxes, or none, wherever their owners are. The calls order
 * their work on `stream` and return when it is finished. */
MUON_API muon_status muon_state_read(muon_optimizer *optimizer, const muon_state_box *boxes,
                                     int64_t count, void *stream);
MUON_API muon_status muon_state_write(muon_optimizer *optimizer, const muon_state_box *boxes,
                                      int64_t count, void *stream);

/* With a look-ahead, a parameter's delayed update and look-ahead are kept in units of a rate, which
 * belongs to the state. It is 0 if no update waits, or if that takes the next step's lr. */
MUON_API muon_status muon_delayed_rate_get(const muon_optimizer *optimizer, const char *name,
                                           double *rate);
/* Collective. Each trainer lists any parameters, or none. An update then waits for them. */
MUON_API muon_status muon_delayed_rates_set(muon_optimizer *optimizer, const char *const *names,
                                            const double *rates, int64_t count);

/* The keys of stochastic rounding, which a resumed run needs to repeat the bits of the first. */
typedef struct muon_progress {
  int64_t steps; /* taken and not skipped */
  uint64_t seed;
} muon_progress;

MUON_API muon_progress muon_progress_get(const muon_optimizer *optimizer);
/* Collective. Also drops delayed updates, so call it before writing them. */
MUON_API muon_status muon_progress_set(muon_optimizer *optimizer, const muon_progress *progress);

/* ---- Reports ---- */

typedef struct muon_block_info {
  int64_t matrices; /* in the stack */
  int64_t rows;
  int64_t cols;
  muon_method method; /* never MUON_METHOD_AUTO */
  bool delayed;       /* an update waits for the next step */
} muon_block_info;

/* Describes one block of a parameter's split; an unsplit parameter has block 0 alone. */
MUON_API muon_status muon_block_describe(const muon_optimizer *optimizer, const char *name,
                                         int32_t block, muon_block_info *info);

typedef enum muon_phase {
  MUON_PHASE_MEASURE,       /* reading gradients for the verdict */
  MUON_PHASE_AGREE,         /* waiting for the verdict of all ranks */
  MUON_PHASE_GATHER,        /* packing, sending and summing gradients, waits included */
  MUON_PHASE_ORTHOGONALIZE, /* momentum and the method */
  MUON_PHASE_SCATTER,       /* packing and sending updates, waits included */
  MUON_PHASE_APPLY,         /* decay and the change to the weights */
  MUON_PHASE_COUNT
} muon_phase;

MUON_API const char *muon_phase_name(muon_phase phase);

/* One rank's share, and its counters since the optimizer was created. */
typedef struct muon_stats {
  int32_t threads;
  int64_t rounds;
  int64_t owned_matrices;
  int64_t owned_elements;
  int64_t state_bytes;     /* momentum and method state, but for what holders lend */
  int64_t buffer_bytes;    /* whole gradients and delayed updates, for the options that keep them */
  int64_t workspace_bytes; /* scratch, within the cap */
  double predicted_seconds; /* the planner's estimate of a step on this rank */
  int64_t steps;
  int64_t skipped_steps;
  int64_t orthogonalized; /* matrices */
  int64_t redone;         /* matrices that took their method's fallback */
  int64_t dropped;        /* matrices whose update was not finite, and so was zeroed */
  double flops;           /* that the methods need; a symmetric product counts half */
  int64_t sent_bytes;     /* gradients and updates */
  int64_t received_bytes;
  double seconds[MUON_PHASE_COUNT]; /* of the host; a GPU's time shows where the host waits */
} muon_stats;

MUON_API muon_stats muon_stats_get(const muon_optimizer *optimizer);
/* Collective. Fills one entry per rank, service ranks included. */
MUON_API muon_status muon_stats_gather(muon_optimizer *optimizer, muon_stats *all);

/* Of one matrix. The first two are of the latest step, and NaN if that was not recorded. */
typedef struct muon_metrics {
  const char *name;
  int32_t stack_index;
  int32_t block;
  double gradient_norm; /* averaged and unscaled, before clipping */
  double update_rms;    /* of the update that the step computed, times the scale but not lr */
  double momentum_norm;
} muon_metrics;

/* Collective, between steps. Points to the figures of all the job's matrices, by name, which last
 * until the optimizer's next collective call. Recording a step takes time, so say when you will ask
 * again: recording starts with the `every`th step from now, or never if that is 0. Skipped steps
 * count too. Before the first call only the first step is recorded. `stream` orders the reading of
 * lent momenta. */
MUON_API muon_status muon_metrics_gather(muon_optimizer *optimizer, int64_t every, void *stream,
                                         const muon_metrics **all, int64_t *count);

/* "none", "mpi", "link", "nccl" or "staged". */
MUON_API const char *muon_transport_name(const muon_optimizer *optimizer);

/* ---- The methods alone ---- */

typedef struct muon_orthogonalizer muon_orthogonalizer;

typedef struct muon_orthogonalize_args {
  int64_t count;
  int64_t rows;
  int64_t cols;
  muon_dtype type;    /* of input and output */
  muon_tensor input;  /* [count, rows, cols] */
  muon_tensor output; /* [count, rows, cols]; it must not overlap the input */
  muon_method_options method;
  void *stream;
} muon_orthogonalize_args;

/* Uses the device, resources and workspace cap of `config`, which may be NULL. Needs no world. */
MUON_API muon_status muon_orthogonalizer_create(const muon_config *config,
                                                muon_orthogonalizer **orthogonalizer);
/* Writes each matrix's approximate polar factor. streaming_power starts from a fresh basis. A
 * matrix that is not finite gets zeros, and the call returns MUON_ERROR_ARGUMENT after writing the
 * others. */
MUON_API muon_status muon_orthogonalize(muon_orthogonalizer *orthogonalizer,
                                        const muon_orthogonalize_args *args);
/* As with muon_optimizer_create_sized(). */
MUON_API muon_status muon_orthogonalize_sized(muon_orthogonalizer *orthogonalizer,
                                              const muon_orthogonalize_args *args,
                                              const muon_sizes *sizes);
MUON_API void muon_orthogonalizer_destroy(muon_orthogonalizer *orthogonalizer);

/* ---- See muon_sizes ---- */

static inline muon_sizes muon_sizes_here(void) {
  const muon_sizes sizes = {sizeof(muon_sizes),     sizeof(muon_piece),
                            sizeof(muon_group),     sizeof(muon_step_args),
                            sizeof(muon_parameter), sizeof(muon_method_options)};
  return sizes;
}

static inline muon_status muon_optimizer_create_here(muon_world *world, const muon_config *config,
                                                     const muon_piece *pieces, int64_t count,
                                                     muon_optimizer **optimizer) {
  const muon_sizes sizes = muon_sizes_here();
  return muon_optimizer_create_sized(world, config, pieces, count, &sizes, optimizer);
}
#define muon_optimizer_create muon_optimizer_create_here

static inline muon_status muon_orthogonalize_here(muon_orthogonalizer *orthogonalizer,
                                                  const muon_orthogonalize_args *args) {
  const muon_sizes sizes = muon_sizes_here();
  return muon_orthogonalize_sized(orthogonalizer, args, &sizes);
}
#define muon_orthogonalize muon_orthogonalize_here

#ifdef __cplusplus
}
#endif

#include <muonshard/checkpoint.h>
#include <muonshard/qk_clip.h>

#endif

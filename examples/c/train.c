/* Trains model.c on several ranks, and checks the weights against one process without gradsync. */

#include <gradsync/c_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define TRY(call)                               \
  do {                                          \
    const gradsync_status status_ = (call);     \
    if (status_ != GRADSYNC_OK) return status_; \
  } while (0)

enum { STEPS = 200, PARAMETERS = 2 * LAYERS + 1 };
static const float rate = 0.03F;

struct trainer {
  int sharded;
  float weights[TOTAL];
  struct activations activations;
  gradsync_reducer* reducer;
  size_t weight[LAYERS], bias[LAYERS], head; /* ids */
  size_t loss;                               /* a metric's index */
};

static gradsync_parameter tensor(struct trainer* t, const char* name, size_t offset,
                                 const int64_t* shape, size_t dimensions) {
  return (gradsync_parameter){.struct_size = sizeof(gradsync_parameter),
                              .name = name,
                              .shape = shape,
                              .dimensions = dimensions,
                              .dtype = GRADSYNC_F32,
                              .data = t->weights + offset,
                              .in_block = 1,
                              .block_offset = offset};
}

static int describe(struct trainer* t, gradsync_model* model) {
  const int64_t shape[] = {LAYERS, WIDTH, WIDTH};
  const gradsync_parameter weight = tensor(t, "weight", WEIGHT_AT, shape, 3);
  const gradsync_parameter bias = tensor(t, "bias", BIAS_AT, shape, 2);
  const gradsync_parameter head = tensor(t, "head", HEAD_AT, shape + 2, 1);
  for (size_t layer = 0; layer < LAYERS; ++layer) { /* in the order of forward */
    TRY(gradsync_model_add_layer(model, &weight, layer, &t->weight[layer]));
    TRY(gradsync_model_add_layer(model, &bias, layer, &t->bias[layer]));
  }
  TRY(gradsync_model_add(model, &head, &t->head));
  return gradsync_model_add_metric(model, "loss", GRADSYNC_MEAN, &t->loss);
}

static int build_reducer(struct trainer* t, gradsync_backend* backend) {
  const gradsync_options options = {
      .struct_size = sizeof options,
      .shards = t->sharded ? GRADSYNC_SHARDS_EVEN : GRADSYNC_SHARDS_NONE,
      .bucket_bytes = 4096, /* about a layer of this small model */
      .broadcast_parameters = 1,
      .block_elements = TOTAL};
  gradsync_model* model = NULL;
  TRY(gradsync_model_create(&model));
  int status = describe(t, model);
  if (status == GRADSYNC_OK)
    status = gradsync_reducer_create(backend, model, &options, &t->reducer);
  gradsync_model_destroy(model);
  return status;
}

/* Each rank updates only what it owns, and then they exchange the new weights. */
static int update_shards(struct trainer* t, const float* gradients) {
  for (size_t id = 0; id < PARAMETERS; ++id) {
    gradsync_view shard = {.struct_size = sizeof shard};
    TRY(gradsync_gradient(t->reducer, id, &shard));
    if (shard.count == 0) continue;
    const size_t first = (size_t)((const float*)shard.data - gradients);
    for (size_t i = first; i < first + shard.count; ++i) t->weights[i] -= rate * gradients[i];
  }
  return gradsync_all_gather_parameters(t->reducer, NULL);
}

static int step(struct trainer* t, float* gradients, unsigned batch) {
  TRY(gradsync_set_metric(t->reducer, t->loss, forward(t->weights, &t->activations, batch)));
  backward_head(t->weights, &t->activations, gradients);
  TRY(gradsync_declare_final(t->reducer, t->head, NULL));
  for (int layer = LAYERS - 1; layer >= 0; --layer) {
    backward_layer(t->weights, &t->activations, layer, gradients);
    TRY(gradsync_declare_final(t->reducer, t->weight[layer], NULL)); /* it may leave now */
    TRY(gradsync_declare_final(t->reducer, t->bias[layer], NULL));
  }
  TRY(gradsync_finish(t->reducer, NULL));

  if (t->sharded) {
    TRY(update_shards(t, gradients));
  } else {
    for (int i = 0; i < TOTAL; ++i) t->weights[i] -= rate * gradients[i];
  }
  return gradsync_clear(t->reducer, NULL); /* zeroes the gradients */
}

/* The largest difference from one process that trains on all ranks' batches. */
static double difference_from_one_process(const float* trained, unsigned ranks) {
  float weights[TOTAL];
  struct activations activations;
  initialise(weights, 0);
  for (unsigned n = 0; n < STEPS; ++n) {
    float gradients[TOTAL] = {0};
    for (unsigned rank = 0; rank < ranks; ++rank) {
      forward(weights, &activations, n * ranks + rank);
      backward_head(weights, &activations, gradients);
      for (int layer = LAYERS - 1; layer >= 0; --layer) {
        backward_layer(weights, &activations, layer, gradients);
      }
    }
    for (int i = 0; i < TOTAL; ++i) weights[i] -= rate * gradients[i] / (float)ranks;
  }
  double largest = 0;
  for (int i = 0; i < TOTAL && !isnan(largest); ++i) {
    const double difference = fabsf(weights[i] - trained[i]);
    if (!(difference <= largest)) largest = difference;
  }
  return largest;
}

static int train(struct trainer* t) {
  const unsigned rank = (unsigned)gradsync_rank(t->reducer);
  const unsigned ranks = (unsigned)gradsync_size(t->reducer);
  gradsync_view block = {.struct_size = sizeof block};
  TRY(gradsync_block(t->reducer, &block));
  float* gradients = block.data; /* TOTAL zeros, in the layout of the weights */

  for (unsigned n = 0; n < STEPS; ++n) {
    TRY(step(t, gradients, n * ranks + rank));
    double loss = 0;
    TRY(gradsync_get_metric(t->reducer, t->loss, &loss, NULL));
    if (rank == 0 && n % 50 == 0) printf("step %3u: loss %.4f\n", n, loss);
  }
  TRY(gradsync_check_replicas(t->reducer, NULL));

  double held_out = forward(t->weights, &t->activations, STEPS * ranks + rank);
  TRY(gradsync_all_reduce(t->reducer, &held_out, 1, GRADSYNC_MEAN));
  if (rank != 0) return 0;
  const double difference = difference_from_one_process(t->weights, ranks);
  const int same = difference < 1e-5;
  printf("held-out loss %.4f\n%u ranks %s one process: the weights differ by at most %.1e\n",
         held_out, ranks, same ? "match" : "do not match", difference);
  return same ? 0 : 1;
}

static int rank_main(gradsync_backend* backend, void* sharded) {
  struct trainer t = {.sharded = *(const int*)sharded};
  initialise(t.weights, (unsigned)gradsync_backend_rank(backend)); /* rank 0's are broadcast */
  TRY(build_reducer(&t, backend));
  const int status = train(&t);
  gradsync_reducer_destroy(t.reducer);
  return status;
}

/* One rank of a job that torchrun, srun or mpirun has started. */
static int launched_rank(int sharded) {
  gradsync_backend* backend = NULL;
  TRY(gradsync_backend_from_environment(&backend));
  const int status = rank_main(backend, &sharded);
  gradsync_backend_destroy(backend);
  return status;
}

static int mpi_rank(int sharded) {
  gradsync_backend* mpi = NULL;
  gradsync_backend* shared = NULL;
  TRY(gradsync_mpi_start());
  TRY(gradsync_backend_mpi(NULL, &mpi));
  int status = gradsync_backend_shared_memory(mpi, NULL, &shared);
  gradsync_backend_destroy(mpi);
  if (status == GRADSYNC_OK) status = rank_main(shared, &sharded);
  gradsync_backend_destroy(shared);
  return status == GRADSYNC_OK ? gradsync_mpi_end() : status;
}

static int usage(FILE* out, int status) {
  fputs(
      "usage: run.sh [--ranks 1..64] [--sharded] [--backend processes|threads|environment|mpi]\n"
      "With the last two, the launcher sets the number of ranks.\n",
      out);
  return status;
}

int main(int argc, char** argv) {
  const char* backend = "processes";
  int ranks = 3;
  int sharded = 0;
  for (int i = 1; i < argc; ++i) {
    if (strcmp(argv[i], "--help") == 0) return usage(stdout, 0);
    if (strcmp(argv[i], "--sharded") == 0) {
      sharded = 1;
    } else if (strcmp(argv[i], "--backend") == 0 && i + 1 < argc) {
      backend = argv[++i];
    } else if (strcmp(argv[i], "--ranks") == 0 && i + 1 < argc) {
      char* end = NULL;
      const long number = strtol(argv[++i], &end, 10);
      if (*end != '\0' || number < 1 || number > 64) return usage(stderr, 2);
      ranks = (int)number;
    } else {
      return usage(stderr, 2);
    }
  }

  int status = 0;
  if (strcmp(backend, "processes") == 0) {
    status = gradsync_run_processes(ranks, rank_main, &sharded, NULL);
  } else if (strcmp(backend, "threads") == 0) {
    status = gradsync_run_threads(ranks, rank_main, &sharded);
  } else if (strcmp(backend, "environment") == 0) {
    status = launched_rank(sharded);
  } else if (strcmp(backend, "mpi") == 0) {
    status = mpi_rank(sharded);
  } else {
    return usage(stderr, 2);
  }
  if (status < 0) fprintf(stderr, "train: %s\n", gradsync_last_error()->message);
  return status == 0 ? 0 : 1;
}

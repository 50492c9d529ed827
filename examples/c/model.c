#include "model.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

/* Between -1 and 1. */
static float uniform(uint64_t* state) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (float)(*state >> 40) / (1 << 23) - 1;
}

void initialise(float* weights, unsigned seed) {
  uint64_t state = seed;
  memset(weights, 0, TOTAL * sizeof *weights);
  for (int i = 0; i < LAYERS * WIDTH * WIDTH; ++i) weights[WEIGHT_AT + i] = uniform(&state) / WIDTH;
  for (int i = 0; i < WIDTH; ++i) weights[HEAD_AT + i] = uniform(&state) / WIDTH;
}

double forward(const float* weights, struct activations* a, unsigned batch) {
  uint64_t state = (batch + 1) * UINT64_C(0x9e3779b97f4a7c15);
  double loss = 0;
  for (int b = 0; b < BATCH; ++b) {
    for (int i = 0; i < WIDTH; ++i) a->x[0][b][i] = uniform(&state);
    for (int layer = 0; layer < LAYERS; ++layer) {
      const float* in = a->x[layer][b];
      for (int o = 0; o < WIDTH; ++o) {
        const int row = layer * WIDTH + o;
        float sum = weights[BIAS_AT + row];
        for (int i = 0; i < WIDTH; ++i) sum += weights[WEIGHT_AT + row * WIDTH + i] * in[i];
        a->x[layer + 1][b][o] = in[o] + tanhf(sum);
      }
    }
    const float target = sinf(2 * a->x[0][b][0]) - a->x[0][b][1] + 0.5F;
    float y = 0;
    for (int i = 0; i < WIDTH; ++i) y += weights[HEAD_AT + i] * a->x[LAYERS][b][i];
    a->error[b] = y - target;
    loss += a->error[b] * a->error[b] / BATCH;
  }
  return loss;
}

void backward_head(const float* weights, struct activations* a, float* gradients) {
  for (int b = 0; b < BATCH; ++b) {
    const float dy = 2 * a->error[b] / BATCH;
    for (int i = 0; i < WIDTH; ++i) {
      gradients[HEAD_AT + i] += dy * a->x[LAYERS][b][i];
      a->dx[b][i] = dy * weights[HEAD_AT + i];
    }
  }
}

void backward_layer(const float* weights, struct activations* a, int layer, float* gradients) {
  for (int b = 0; b < BATCH; ++b) {
    const float* in = a->x[layer][b];
    float dsum[WIDTH];
    for (int o = 0; o < WIDTH; ++o) {
      const float activation = a->x[layer + 1][b][o] - in[o];
      dsum[o] = a->dx[b][o] * (1 - activation * activation);
    }
    for (int o = 0; o < WIDTH; ++o) {
      const int row = layer * WIDTH + o;
      gradients[BIAS_AT + row] += dsum[o];
      for (int i = 0; i < WIDTH; ++i) {
        gradients[WEIGHT_AT + row * WIDTH + i] += dsum[o] * in[i];
        a->dx[b][i] += dsum[o] * weights[WEIGHT_AT + row * WIDTH + i];
      }
    }
  }
}

/* A small residual network in the style of llm.c. It knows nothing of gradsync.
 *
 * All weights are one flat array, and so are their gradients. A tensor holds all its layers. */

#ifndef MODEL_H
#define MODEL_H

enum { LAYERS = 4, WIDTH = 30, BATCH = 8 };

/* Where each tensor begins, padded to a multiple of 64 elements. */
enum {
  WEIGHT_AT = 0,                                       /* [LAYERS][WIDTH][WIDTH] */
  BIAS_AT = (LAYERS * WIDTH * WIDTH + 63) / 64 * 64,   /* [LAYERS][WIDTH] */
  HEAD_AT = BIAS_AT + (LAYERS * WIDTH + 63) / 64 * 64, /* [WIDTH] */
  TOTAL = HEAD_AT + 64
};

struct activations {
  float x[LAYERS + 1][BATCH][WIDTH];
  float dx[BATCH][WIDTH];
  float error[BATCH];
};

void initialise(float* weights, unsigned seed);

/* Returns the mean loss of the batch with this number. */
double forward(const float* weights, struct activations* a, unsigned batch);

/* These add to `gradients`. Call the first, and then the second from the last layer to the first.
 */
void backward_head(const float* weights, struct activations* a, float* gradients);
void backward_layer(const float* weights, struct activations* a, int layer, float* gradients);

#endif

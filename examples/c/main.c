/* Calls the kernel that dense.py exports, and checks every element of its result. */
#include <stdio.h>

#include "dense.h"

enum { BATCH = 100, INPUTS = 256, OUTPUTS = 512 };

static float x[BATCH][INPUTS], weights[INPUTS][OUTPUTS], bias[OUTPUTS], y[BATCH][OUTPUTS];

static DLTensor row_major(void *data, int32_t rank, int64_t *shape) {
    DLTensor tensor = {data, {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, NULL, 0};
    return tensor;
}

int main(void) {
    /* Sums of small integers are exact in any order. */
    for (int k = 0; k < INPUTS; k++) {
        for (int i = 0; i < BATCH; i++) x[i][k] = (float)((i + 3 * k) % 7 - 3);
        for (int j = 0; j < OUTPUTS; j++) weights[k][j] = (float)((k * j + j) % 5 - 2);
    }
    for (int j = 0; j < OUTPUTS; j++) bias[j] = (float)(j % 3);

    int64_t x_shape[] = {BATCH, INPUTS}, weights_shape[] = {INPUTS, OUTPUTS};
    int64_t bias_shape[] = {OUTPUTS}, y_shape[] = {BATCH, OUTPUTS};
    DLTensor x_tensor = row_major(x, 2, x_shape), weights_tensor = row_major(weights, 2, weights_shape);
    DLTensor bias_tensor = row_major(bias, 1, bias_shape), y_tensor = row_major(y, 2, y_shape);
    if (dense(&x_tensor, &weights_tensor, &bias_tensor, 0.25f, &y_tensor) != 0) {
        fprintf(stderr, "%s\n", tilewright_last_error());
        return 1;
    }

    for (int i = 0; i < BATCH; i++) {
        for (int j = 0; j < OUTPUTS; j++) {
            float sum = bias[j];
            for (int k = 0; k < INPUTS; k++) sum += x[i][k] * weights[k][j];
            if (y[i][j] != (sum > 0 ? sum : 0.25f * sum)) {
                fprintf(stderr, "y[%d][%d] is wrong\n", i, j);
                return 1;
            }
        }
    }
    printf("dense: all %d results match C's\n", BATCH * OUTPUTS);

    y_shape[0] = BATCH - 1;
    if (dense(&x_tensor, &weights_tensor, &bias_tensor, 0.25f, &y_tensor) != TILEWRIGHT_ARGUMENT_ERROR) return 1;
    printf("A wrong shape is refused: %s\n", tilewright_last_error());
    return 0;
}

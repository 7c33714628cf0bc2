/* Usage: c_driver WIDTH HEIGHT FORMAT < frames > results
 *
 * Checks the self-test and the error codes, then writes for each frame the resized image, the logits, the
 * probabilities, the outlier score and `unsure`. It includes model.c to read the resized rows. */

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.c"

static void check_error_codes(void)
{
    const int size = MODEL_IMAGE_SIZE;
    const uint8_t row[IMAGE_ROW_BYTES] = {0};
    assert(model_get_result(NULL, NULL) == MODEL_ERROR_SEQUENCE);
    assert(model_push_row(row) == MODEL_ERROR_SEQUENCE);
    assert(model_classify(NULL, NULL) == MODEL_ERROR_ARGUMENT);
    assert(model_begin_frame(size - 1, size, MODEL_RGB888) == MODEL_ERROR_ARGUMENT);
    assert(model_begin_frame(size, MODEL_MAX_FRAME_SIZE + 1, MODEL_RGB888) == MODEL_ERROR_ARGUMENT);
    assert(model_begin_frame(size, size, (model_pixel_format)3) == MODEL_ERROR_ARGUMENT);
    assert(model_push_row(row) == MODEL_ERROR_SEQUENCE);
    assert(model_get_class_name(-1) == NULL && model_get_class_name(MODEL_CLASS_COUNT) == NULL);
    /* This frame stays unfinished, which must not affect the next. */
    assert(model_begin_frame(size, 2 * size, MODEL_RGB888) == MODEL_OK);
    assert(model_push_row(NULL) == MODEL_ERROR_ARGUMENT);
    for (int y = 1; y <= size; y++) {
        assert(model_push_row(row) == 2 * size - y);
    }
    assert(model_get_result(NULL, NULL) == MODEL_ERROR_SEQUENCE);
}

int main(int argc, char **argv)
{
    assert(argc == 4);
    const int width = atoi(argv[1]);
    const int height = atoi(argv[2]);
    const model_pixel_format format = (model_pixel_format)atoi(argv[3]);
    const size_t row_bytes = (size_t)width * (format == MODEL_RGB888 ? 3 : 2);
    uint8_t *frame = malloc(row_bytes * height);
    check_error_codes();
    while (fread(frame, row_bytes, height, stdin) == (size_t)height) {
        int written_row_count = 0;
        assert(model_begin_frame(width, height, format) == MODEL_OK);
        for (int y = 0; y < height; y++) {
            assert(model_push_row(frame + y * row_bytes) == height - 1 - y);
            while (written_row_count < state.row_counts[0] && written_row_count < MODEL_IMAGE_SIZE) {
                fwrite(get_row(&layers[0], written_row_count++), IMAGE_ROW_BYTES, 1, stdout);
            }
        }
        assert(model_push_row(frame) == MODEL_ERROR_SEQUENCE);
        model_result result;
        float probabilities[MODEL_CLASS_COUNT];
        const int class_index = model_get_result(&result, probabilities);
        assert(class_index == result.class_index && result.probability == probabilities[class_index]);
        fwrite(result.logits, sizeof(float), MODEL_CLASS_COUNT, stdout);
        fwrite(probabilities, sizeof probabilities, 1, stdout);
        fwrite(&result.outlier_score, sizeof(float), 1, stdout);
        fwrite(&result.unsure, sizeof(int), 1, stdout);
        assert(model_classify_frame(frame, width, height, format, &result) == class_index);
        assert(result.probability == probabilities[class_index]);
        assert(model_run_self_test() == MODEL_OK);
    }
    free(frame);
    return 0;
}

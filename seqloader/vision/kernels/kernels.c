/* Loops over pixels that give Pillow's results bit for bit, written for the compiler to vectorise.
 *
 * A pixel is a word of four bytes: red, green, blue and one that means nothing. Strides are in
 * bytes. Each function touches only the pixels that its sizes describe, and `__init__.py` takes
 * those from the arrays. Rounding is part of the result, so nothing here may be reassociated or
 * fused, and a float is never a double by accident.
 */

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef ptrdiff_t size;
typedef uint8_t byte;
typedef uint32_t pixel __attribute__((aligned(1), may_alias));

/* Work is done on groups of 8 pixels. */
enum { GROUP = 8, GROUP_BYTES = 32 };
typedef uint32_t group __attribute__((vector_size(GROUP_BYTES)));
typedef int32_t channel __attribute__((vector_size(GROUP_BYTES)));
typedef byte group_bytes __attribute__((vector_size(GROUP_BYTES)));
typedef int32_t group_sums __attribute__((vector_size(4 * GROUP_BYTES)));
typedef float group_floats __attribute__((vector_size(4 * GROUP_BYTES)));

INLINE group load(const byte *from, size count) {
    group found = {0};
    if (count >= GROUP) memcpy(&found, from, GROUP_BYTES);
    else memcpy(&found, from, 4 * count);
    return found;
}

INLINE void store(byte *to, group value, size count) {
    if (count >= GROUP) memcpy(to, &value, GROUP_BYTES);
    else memcpy(to, &value, 4 * count);
}

INLINE void transpose(group rows[GROUP]) {
    group pairs[GROUP], fours[GROUP];
    for (int n = 0; n < GROUP; n += 2) {
        pairs[n] = __builtin_shufflevector(rows[n], rows[n + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[n + 1] = __builtin_shufflevector(rows[n], rows[n + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int n = 0; n < GROUP; n += 4)
        for (int k = 0; k < 2; k++) {
            group a = pairs[n + k], b = pairs[n + k + 2];
            fours[n + 2 * k] = __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
            fours[n + 2 * k + 1] = __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
        }
    for (int n = 0; n < 4; n++) {
        rows[n] = __builtin_shufflevector(fours[n], fours[n + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        rows[n + 4] = __builtin_shufflevector(fours[n], fours[n + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

/* ---- Resampling: two passes with weights of 22 bits, rounded to bytes after each. ---- */

enum { WEIGHT_BITS = 22, BILINEAR = 1, BICUBIC = 2 }; /* a filter's number is also its radius */

/* For each output along one axis: its first input, how many it has, and their weights. */
typedef struct {
    int32_t *table;
    size step, outputs;
    size start, stop; /* the inputs that any of them needs */
} Taps;

INLINE double weight_at(int filter, double x) {
    x = __builtin_fabs(x);
    if (filter == BILINEAR) return x < 1.0 ? 1.0 - x : 0.0;
    if (x < 1.0) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2.0 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0.0;
}

/* The taps of `count` outputs from `first` on, where `inputs` become `outputs`. */
static Taps taps_for(int filter, size inputs, size outputs, size first, size count) {
    double scale = (double)inputs / outputs, widening = MAX(scale, 1.0);
    double radius = filter * widening, narrowing = 1.0 / widening;
    Taps taps = {NULL, 2 + (2 * (size)radius + 3), count, inputs, 0};
    taps.table = malloc(count * taps.step * sizeof(int32_t));
    for (size n = 0; taps.table && n < count; n++) {
        double centre = (first + n + 0.5) * scale, total = 0;
        size start = MAX((size)(centre - radius + 0.5), 0);
        size stop = MIN((size)(centre + radius + 0.5), inputs);
        int32_t *own = taps.table + n * taps.step;
        for (size x = start; x < stop; x++)
            total += weight_at(filter, (x - centre + 0.5) * narrowing);
        for (size x = start; x < stop; x++) {
            double weight = weight_at(filter, (x - centre + 0.5) * narrowing) / total;
            own[2 + x - start] = (int32_t)((weight < 0 ? -0.5 : 0.5) + weight * (1 << WEIGHT_BITS));
        }
        own[0] = start, own[1] = stop - start;
        taps.start = MIN(taps.start, start), taps.stop = MAX(taps.stop, stop);
    }
    return taps;
}

/* One output's weighted sum of the groups that lie `step` apart. */
INLINE group mixed(const int32_t *own, const byte *first, size step, size count) {
    const channel zero = {0}, half = zero + (1 << (WEIGHT_BITS - 1));
    channel sums[3] = {half, half, half};
#pragma clang loop unroll(disable)
    for (int32_t k = 0; k < own[1]; k++) {
        group pixels = load(first + k * step, count);
        for (int c = 0; c < 3; c++) sums[c] += (channel)(pixels >> 8 * c & 255) * own[2 + k];
    }
    group result = {0};
    for (int c = 0; c < 3; c++) {
        channel level = __builtin_elementwise_max(sums[c] >> WEIGHT_BITS, zero);
        result |= (group)__builtin_elementwise_min(level, zero + 255) << 8 * c;
    }
    return result;
}

/* In both passes, `from` is at the first input that the taps need. */
static void pass_down(const Taps *taps, const byte *from, size stride, size width, byte *to) {
    for (size y = 0; y < taps->outputs; y++, to += 4 * width) {
        const int32_t *own = taps->table + y * taps->step;
        const byte *first = from + (own[0] - taps->start) * stride;
        size x = 0;
        for (; x + GROUP <= width; x += GROUP)
            store(to + 4 * x, mixed(own, first + 4 * x, stride, GROUP), GROUP);
        if (x < width) store(to + 4 * x, mixed(own, first + 4 * x, stride, width - x), width - x);
    }
}

/* Neighbours along a row have different weights, so it turns 8 rows at a time into `columns`. */
static void pass_across(
    const Taps *taps, const byte *from, size stride, size height, byte *to, byte *columns
) {
    size inputs = taps->stop - taps->start, width = taps->outputs;
    group block[GROUP];
    for (size y = 0; y < height; y += GROUP) {
        size rows = MIN(GROUP, height - y);
        for (size x = 0; x < inputs; x += GROUP) {
            for (int n = 0; n < GROUP; n++)
                block[n] = load(from + (y + MIN(n, rows - 1)) * stride + 4 * x, inputs - x);
            transpose(block);
            memcpy(columns + x * GROUP_BYTES, block, sizeof block);
        }
        for (size x = 0; x < width; x += GROUP) {
            for (int n = 0; n < GROUP; n++) {
                const int32_t *own = taps->table + MIN(x + n, width - 1) * taps->step;
                const byte *first = columns + (own[0] - taps->start) * GROUP_BYTES;
                block[n] = mixed(own, first, GROUP_BYTES, GROUP);
            }
            transpose(block);
            for (int n = 0; n < GROUP; n++)
                if (n < rows) store(to + 4 * ((y + n) * width + x), block[n], width - x);
        }
    }
}

/* A part of an image's resized form, and so only the work for that part. 0 if memory ran out. */
EXPORT int resample(
    const byte *from, size stride, size old_height, size old_width, size new_height, size new_width,
    size top, size left, size height, size width, size filter, size is_down_first, byte *to
) {
    Taps down = taps_for(filter, old_height, new_height, top, height);
    Taps across = taps_for(filter, old_width, new_width, left, width);
    size rows = down.stop - down.start, inputs = across.stop - across.start;
    byte *between = NULL, *columns = NULL;
    if (down.table && across.table) {
        between = malloc(4 * (is_down_first ? height * inputs : rows * width));
        columns = malloc((inputs + GROUP) * GROUP_BYTES);
        from += down.start * stride + 4 * across.start;
    }
    int has_room = between && columns;
    if (has_room && is_down_first) {
        pass_down(&down, from, stride, inputs, between);
        pass_across(&across, between, 4 * inputs, height, to, columns);
    } else if (has_room) {
        pass_across(&across, from, stride, rows, between, columns);
        pass_down(&down, between, 4 * width, width, to);
    }
    free(down.table), free(across.table), free(between), free(columns);
    return has_room;
}

/* ---- Moving pixels ---- */

/* Pixels of three bytes as words. */
EXPORT void widen(const byte *from, size stride, size height, size width, pixel *restrict to) {
    for (size y = 0; y < height; y++, from += stride, to += width)
        for (size x = 0; x < width; x++)
            to[x] = from[3 * x] | from[3 * x + 1] << 8 | from[3 * x + 2] << 16;
}

/* The nearest pixel under a matrix whose six numbers have 16 bits of fraction, or else `fill`. */
EXPORT void warp(
    const pixel *from, size height, size width, const int32_t *matrix, size fill, pixel *restrict to
) {
    const int32_t across_x = matrix[0], across_y = matrix[3], rows = height, columns = width;
    for (int32_t y = 0; y < rows; y++, to += width) {
        int32_t first_x = matrix[2] + y * matrix[1], first_y = matrix[5] + y * matrix[4];
        for (int32_t x = 0; x < columns; x++) {
            int32_t column = (first_x + x * across_x) >> 16, row = (first_y + x * across_y) >> 16;
            int is_inside = (column >= 0) & (column < columns) & (row >= 0) & (row < rows);
            uint32_t found = from[is_inside ? row * columns + column : 0];
            to[x] = is_inside ? found : (uint32_t)fill;
        }
    }
}

/* ---- Colours ---- */

#define RED(p) ((int32_t)((p) & 255))
#define GREEN(p) ((int32_t)((p) >> 8 & 255))
#define BLUE(p) ((int32_t)((p) >> 16 & 255))

INLINE int32_t grey_of(uint32_t p) {
    return (RED(p) * 19595 + GREEN(p) * 38470 + BLUE(p) * 7471 + 0x8000) >> 16;
}

INLINE uint32_t blend(int32_t base, int32_t value, float factor) {
    float mixed = (float)base + factor * (float)(value - base);
    return (int32_t)MIN(MAX(mixed, 0.0f), 255.0f);
}

INLINE uint32_t blend_pixel(int32_t base, uint32_t p, float factor) {
    return blend(base, RED(p), factor) | blend(base, GREEN(p), factor) << 8
        | blend(base, BLUE(p), factor) << 16;
}

EXPORT void greyed(const pixel *from, size count, pixel *restrict to) {
    for (size n = 0; n < count; n++) to[n] = grey_of(from[n]) * 0x010101;
}

EXPORT void brightened(const pixel *from, size count, float factor, pixel *restrict to) {
    for (size n = 0; n < count; n++) to[n] = blend_pixel(0, from[n], factor);
}

EXPORT void contrasted(const pixel *from, size count, float factor, pixel *restrict to) {
    int64_t total = 0;
    for (size n = 0; n < count; n++) total += grey_of(from[n]);
    int32_t mean = (int32_t)((double)total / count + 0.5);
    for (size n = 0; n < count; n++) to[n] = blend_pixel(mean, from[n], factor);
}

EXPORT void saturated(const pixel *from, size count, float factor, pixel *restrict to) {
    for (size n = 0; n < count; n++) to[n] = blend_pixel(grey_of(from[n]), from[n], factor);
}

/* To bytes of hue, saturation and value, round the circle of hues by `shift`, and back.
 *
 * Pillow goes by floats and doubles. This has fewer divisions, and gives the same for every colour.
 */
EXPORT void hue_shifted(const pixel *from, size count, size shift, pixel *restrict to) {
    for (size n = 0; n < count; n++) {
        int32_t red = RED(from[n]), green = GREEN(from[n]), blue = BLUE(from[n]);
        int32_t value = MAX(red, MAX(green, blue)), range = value - MIN(red, MIN(green, blue));
        int is_red = red == value, is_green = green == value;
        int32_t ahead = is_red ? blue : is_green ? red : green;
        int32_t behind = is_red ? green : is_green ? blue : red;
        float spread = (float)MAX(range, 1);
        float first = (float)(value - ahead) / spread, second = (float)(value - behind) / spread;
        float sixths = (is_red ? 0.0 : is_green ? 2.0 : 4.0) + (double)first - (double)second;
        double turns = sixths * (1 / 6.0) + 1.0;
        float turn = turns >= 1.0 ? turns - 1.0 : turns;
        int32_t hue = ((int32_t)(turn * 255.0) + (int32_t)shift) & 255;
        int32_t saturation = (int32_t)((spread / (float)MAX(value, 1)) * 255.0);

        /* The rest is whole numbers over 255 and its square, which never fall half way. */
        int32_t sector = hue * 6 / 255, part = hue * 6 - sector * 255;
        int32_t fall = saturation * (sector & 1 ? part : 255 - part);
        uint32_t low = (uint32_t)(value * (255 - saturation) + 127) / 255;
        uint32_t middle = (uint32_t)(value * (65025 - fall) + 32512) / 65025, high = value;
        sector = sector == 6 ? 0 : sector;
        uint32_t r = sector == 0 || sector == 5 ? high : sector == 1 || sector == 4 ? middle : low;
        uint32_t g = sector == 1 || sector == 2 ? high : sector == 0 || sector == 3 ? middle : low;
        uint32_t b = sector == 3 || sector == 4 ? high : sector == 2 || sector == 5 ? middle : low;
        to[n] = range ? r | g << 8 | b << 16 : from[n];
    }
}

/* ---- To a tensor's numbers, by a table of 256 for each channel ---- */

/* `step` is from one pixel to the next, and may be negative. If it is 4, the pixels are words. The
 * result is (C, H, W) or (H, W, C). */
#define LOOK_UP(name, number)                                                               \
    EXPORT void name(                                                                       \
        const byte *from, size stride, size step, size height, size width, size channels,   \
        const number *table, size is_channels_last, number *restrict to                     \
    ) {                                                                                     \
        for (size y = 0; y < height; y++, from += stride)                                   \
            for (int c = 0; c < channels; c++) {                                            \
                const number *own = table + 256 * c;                                        \
                const pixel *words = (const pixel *)from;                                   \
                number *row = to + (c * height + y) * width;                                \
                if (is_channels_last)                                                       \
                    for (size x = 0; x < width; x++)                                        \
                        to[(y * width + x) * channels + c] = own[from[x * step + c]];       \
                else if (step == 4)                                                         \
                    for (size x = 0; x < width; x++) row[x] = own[words[x] >> 8 * c & 255]; \
                else if (step == -4)                                                        \
                    for (size x = 0; x < width; x++) row[x] = own[words[-x] >> 8 * c & 255];\
                else                                                                        \
                    for (size x = 0; x < width; x++) row[x] = own[from[x * step + c]];      \
            }                                                                               \
    }

LOOK_UP(look_up_1, uint8_t)
LOOK_UP(look_up_2, uint16_t)
LOOK_UP(look_up_4, uint32_t)

/* The same for a batch of shape (N, C, H, W), whose images have `area` pixels. */
EXPORT void look_up_planes(
    const byte *from, size images, size channels, size area, const float *table, float *restrict to
) {
    for (size plane = 0; plane < images * channels; plane++, from += area, to += area) {
        const float *own = table + 256 * (plane % channels);
        for (size n = 0; n < area; n++) to[n] = own[from[n]];
    }
}

/* ---- A Gaussian blur, which is close to torchvision's but not the same ---- */

INLINE size reflected(size place, size length) {
    return place < 0 ? -place : place >= length ? 2 * length - 2 - place : place;
}

/* Each radius is less than its side, and has that many weights after the centre's. */
EXPORT int blurred(
    const byte *from, size height, size width, const float *down, size down_radius,
    const float *across, size across_radius, byte *restrict to
) {
    /* One row after the pass down, with its reflections and room for a whole last group. */
    float *padded = calloc(4 * (width + 2 * across_radius + GROUP), sizeof(float));
    if (!padded) return 0;
    float *row = padded + 4 * across_radius;
    for (size y = 0; y < height; y++) {
        for (size x = 0; x < width; x += GROUP) {
#define BYTES(r) __builtin_convertvector( \
    (group_bytes)load(from + 4 * (reflected(r, height) * width + x), width - x), group_sums)
            group_floats sums = __builtin_convertvector(BYTES(y), group_floats) * down[0];
            for (size k = 1; k <= down_radius; k++)
                sums += down[k]
                    * __builtin_convertvector(BYTES(y - k) + BYTES(y + k), group_floats);
            memcpy(row + 4 * x, &sums, sizeof sums);
        }
        for (size k = 1; k <= across_radius; k++) {
            memcpy(row - 4 * k, row + 4 * k, 4 * sizeof(float));
            memcpy(row + 4 * (width - 1 + k), row + 4 * (width - 1 - k), 4 * sizeof(float));
        }
        for (size x = 0; x < width; x += GROUP) {
            group_floats sums, before, after;
            memcpy(&sums, row + 4 * x, sizeof sums);
            sums = sums * across[0] + 0.5f;
            for (size k = 1; k <= across_radius; k++) {
                memcpy(&before, row + 4 * (x - k), sizeof sums);
                memcpy(&after, row + 4 * (x + k), sizeof sums);
                sums += (before + after) * across[k];
            }
            group_sums rounded = __builtin_convertvector(sums, group_sums);
            group result = (group)__builtin_convertvector(rounded, group_bytes);
            store(to + 4 * (y * width + x), result, width - x);
        }
    }
    free(padded);
    return 1;
}

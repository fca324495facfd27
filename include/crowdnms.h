// crowdnms for C99 and C++: non-maximum suppression for crowds, one image a call.
// See docs/c.md, and docs/rules.md for what each method computes.
//
// A call keeps no state and may run on any number of threads at once.
#ifndef CROWDNMS_H
#define CROWDNMS_H

#include <stdbool.h>
#include <stdint.h>

#if !defined(CROWDNMS_BUILDING)
#define CROWDNMS_API
#elif defined(_WIN32)
#define CROWDNMS_API __declspec(dllexport)
#else
#define CROWDNMS_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { CROWDNMS_GREEDY, CROWDNMS_SOFT, CROWDNMS_ADAPTIVE, CROWDNMS_NOH, CROWDNMS_MA };
enum { CROWDNMS_XYXY, CROWDNMS_XYWH, CROWDNMS_CXCYWH };
enum { CROWDNMS_IOU, CROWDNMS_IOS };
enum { CROWDNMS_HARD, CROWDNMS_LINEAR, CROWDNMS_GAUSSIAN };

// Python's options, by the same names. Start from crowdnms_defaults. An option that the method does
// not read must keep its default.
typedef struct crowdnms_options {
  int32_t method;
  int32_t box_format;
  int32_t metric;            // greedy and soft
  int32_t decay;             // soft, adaptive and NOH
  int64_t max_detections;    // at least 0; INT64_MAX for no limit
  double iou_threshold;      // in [0, 1]
  double score_threshold;    // at least 0 where the method rescores; -INFINITY for none
  double sigma;              // of a Gaussian decay; above 0
  double density_threshold;  // NOH; in [0, 1]
  double nearby_sigma;       // NOH; above 0
  double rescue_weight;      // NOH; in [0, 1], or INFINITY for no rescue
  double c1, c2, c3;         // MA; c1 above 0, the others at least 1
  bool weak_suppression;     // MA
  bool check_values;         // if false, a row with a bad value is skipped instead of refused
} crowdnms_options;

// One image's rows, at most 2^24. A column that the method does not read may be NULL.
typedef struct crowdnms_image {
  int64_t size;
  const float* boxes;      // [size][4]
  const float* scores;     // [size]; a row with -INFINITY is skipped
  const int64_t* classes;  // [size], or NULL for one class
  const float* density;    // [size]; adaptive, NOH and MA
  const float* count;      // [size]; MA
  const float* nearby;     // [size][4]; NOH
} crowdnms_image;

typedef struct crowdnms_image_f64 {
  int64_t size;
  const double* boxes;
  const double* scores;
  const int64_t* classes;
  const double* density;
  const double* count;
  const double* nearby;
} crowdnms_image_f64;

enum {
  CROWDNMS_OK,
  CROWDNMS_BAD_ARGUMENT,  // a NULL pointer that is needed, or a size out of range
  CROWDNMS_BAD_OPTION,
  CROWDNMS_BAD_VALUE,  // in a row of the image
  CROWDNMS_OUT_OF_MEMORY
};

typedef struct crowdnms_result {
  int32_t error;        // CROWDNMS_OK, which is 0, or another of the codes above
  const char* message;  // names the cause; static, and "" without an error
  int64_t count;        // the number of boxes kept; 0 after an error
  int64_t bad_row;      // the first row with a bad value, or -1
} crowdnms_result;

// The defaults of the method's Python function.
CROWDNMS_API crowdnms_options crowdnms_defaults(int32_t method);

// Writes the row numbers and the new scores of the boxes kept, in the order kept. Both outputs need
// room for min(image->size, options->max_detections) items, and must not overlap an input.
CROWDNMS_API crowdnms_result crowdnms_suppress(const crowdnms_image* image,
                                               const crowdnms_options* options, int64_t* indices,
                                               float* scores);
CROWDNMS_API crowdnms_result crowdnms_suppress_f64(const crowdnms_image_f64* image,
                                                   const crowdnms_options* options,
                                                   int64_t* indices, double* scores);

// The same, with each box turned about its centre by angles[row] radians, +x towards +y. An angle
// is within 6.3 either way. NOH-NMS takes none.
CROWDNMS_API crowdnms_result crowdnms_suppress_rotated(const crowdnms_image* image,
                                                       const float* angles,
                                                       const crowdnms_options* options,
                                                       int64_t* indices, float* scores);
CROWDNMS_API crowdnms_result crowdnms_suppress_rotated_f64(const crowdnms_image_f64* image,
                                                           const double* angles,
                                                           const crowdnms_options* options,
                                                           int64_t* indices, double* scores);

#ifdef __cplusplus
}
#endif
#endif

/* The kernel's C API: frozen models and their streams, which is all that an application needs, and
 * then a recurrent cell over a whole sequence, forward or backward, for frameworks.
 *
 * It knows no framework. Every shape is checked before memory is touched, nothing is thrown or
 * printed, and any number of threads may call it at once; they share one pool of workers.
 * B is the batch size, T steps, F features, H units, G gates. */
#ifndef KERAS_RNN_H_
#define KERAS_RNN_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(KERAS_RNN_EXPORTS)
#define KERAS_RNN_API
#elif defined(_WIN32)
#define KERAS_RNN_API __declspec(dllexport)
#else
#define KERAS_RNN_API __attribute__((visibility("default")))
#endif

/* Raised whenever a struct or a signature below changes. */
#define KERAS_RNN_API_VERSION 5

typedef enum {
  KERAS_RNN_OK = 0,
  KERAS_RNN_INVALID_ARGUMENT = 1,
  KERAS_RNN_OUT_OF_MEMORY = 2,
  KERAS_RNN_SYSTEM_ERROR = 3, /* errno tells which */
} keras_rnn_status;

/* Why the last call on this thread that failed did so. Valid until the next one fails. */
KERAS_RNN_API const char* keras_rnn_error(void);

KERAS_RNN_API int32_t keras_rnn_api_version(void);

/* Those that this build holds and this processor runs: fastest first, each followed by a space. */
KERAS_RNN_API const char* keras_rnn_instruction_sets(void);

/* ---- Frozen models ---- */

/* The content of a .krnn file. It never changes, so any number of threads may use it at once. */
typedef struct keras_rnn_model keras_rnn_model;
/* The states for some rows. One thread at a time may use it. */
typedef struct keras_rnn_stream keras_rnn_stream;

typedef int32_t keras_rnn_type;
enum { KERAS_RNN_FLOAT32, KERAS_RNN_FLOAT64, KERAS_RNN_INT32, KERAS_RNN_INT64, KERAS_RNN_BOOL };

/* (B, T, ...) for a port that has time, and otherwise (B, ...); row-major and without gaps. It may
 * be of another type than its port, and is then converted. A bool is one byte. */
typedef struct {
  void* data;
  int64_t count; /* of numbers, which is checked */
  keras_rnn_type type;
} keras_rnn_buffer;

/* An input, an output or a state. */
typedef struct {
  const char* name;
  keras_rnn_type type;
  int32_t has_time;
  int64_t rank;
  const int64_t* shape;      /* without B and T */
  int64_t size;              /* the product of that */
  int64_t frames_per_period; /* of a stream's output that has time */
} keras_rnn_port;

typedef struct {
  const keras_rnn_port* items;
  int64_t count;
} keras_rnn_ports;

/* It lives as long as its model. */
typedef struct {
  keras_rnn_ports inputs, outputs;
  const char* stream_refusal; /* why there are no streams, or null if there are */
  keras_rnn_ports stream_inputs, stream_outputs, stream_states;
  int64_t stream_period;   /* a stream takes a multiple of so many frames: 1 without strides */
  double stream_work;      /* about so many multiply-adds for a frame of a row */
  const char* description; /* JSON: how Python nests the ports, and any `metadata` */
  const void* content;     /* the file */
  size_t content_bytes;
  int64_t stream_delay; /* a stream's outputs lag by so many input frames */
  const char* refusal;  /* why only its parts can run, or null if it takes whole sequences */
  int64_t part_count;
} keras_rnn_model_info;

/* From a file, or from a copy of its bytes. A null `instruction_set` is the fastest. On Windows the
 * path is in UTF-8. */
KERAS_RNN_API keras_rnn_status keras_rnn_model_open(const char* path, const char* instruction_set,
                                                    keras_rnn_model** model);
KERAS_RNN_API keras_rnn_status keras_rnn_model_read(const void* content, size_t bytes,
                                                    const char* instruction_set,
                                                    keras_rnn_model** model);
/* Its streams go on working. */
KERAS_RNN_API void keras_rnn_model_close(keras_rnn_model* model);
KERAS_RNN_API const keras_rnn_model_info* keras_rnn_model_describe(const keras_rnn_model* model);
/* A part is a model on the same weights: a translator's encoder, or one step of its decoder.
 * `description` says which is which. Close it as any model. */
KERAS_RNN_API keras_rnn_status keras_rnn_model_part(const keras_rnn_model* model, int64_t number,
                                                    keras_rnn_model** part);

/* The T of each output from that of each input. It is 1 for a port without time. */
KERAS_RNN_API keras_rnn_status keras_rnn_model_measure(const keras_rnn_model* model,
                                                       const int64_t* input_steps,
                                                       int64_t* output_steps);
/* Whole sequences, on the calling thread. */
KERAS_RNN_API keras_rnn_status keras_rnn_model_run(const keras_rnn_model* model, int64_t batch,
                                                   const int64_t* input_steps,
                                                   const keras_rnn_buffer* inputs,
                                                   int64_t input_count,
                                                   const keras_rnn_buffer* outputs,
                                                   int64_t output_count);

/* Its states start as zeros. */
KERAS_RNN_API keras_rnn_status keras_rnn_stream_create(const keras_rnn_model* model, int64_t batch,
                                                       keras_rnn_stream** stream);
KERAS_RNN_API void keras_rnn_stream_destroy(keras_rnn_stream* stream);

/* Unless they fail, these four allocate nothing, take no lock and make no system call. A model's
 * streams share their scratch memory, so a call does allocate if more than 16 of them, and more
 * than ever before, are in a call at the same moment. */
KERAS_RNN_API keras_rnn_status keras_rnn_stream_run(keras_rnn_stream* stream, int64_t frames,
                                                    const keras_rnn_buffer* inputs,
                                                    int64_t input_count,
                                                    const keras_rnn_buffer* outputs,
                                                    int64_t output_count);
KERAS_RNN_API void keras_rnn_stream_reset(keras_rnn_stream* stream);
KERAS_RNN_API keras_rnn_status keras_rnn_stream_get_state(const keras_rnn_stream* stream,
                                                          int64_t number,
                                                          const keras_rnn_buffer* state);
KERAS_RNN_API keras_rnn_status keras_rnn_stream_set_state(keras_rnn_stream* stream, int64_t number,
                                                          const keras_rnn_buffer* state);

/* ---- Cells, which a build for inference alone leaves out ---- */

/* Row-major, without gaps, and overlapping no array that is written. All zeros leave it out. */
typedef struct {
  void* data;
  const int64_t* shape;
  int64_t rank;
} keras_rnn_array;

typedef struct {
  const char* cell;            /* gru, gru_reset_before, lstm or rnn */
  const char* activation;      /* tanh, sigmoid, hard_sigmoid, relu or linear */
  const char* gate_activation; /* the same choice */
  const char* instruction_set; /* one of keras_rnn_instruction_sets() */
  int32_t number_bytes;        /* 4 for float or 8 for double, in all arrays but mask and saved */
  int32_t go_backwards;
  int32_t zero_output_for_mask;
  int32_t threads; /* at most this many, the caller's included */

  keras_rnn_array x;                     /* (B, T, F) */
  int64_t state_count;                   /* the length of every list of states */
  const keras_rnn_array* initial_states; /* each (B, H); the first is h, the output */
  keras_rnn_array kernel;                /* (F, G * H), with the gates in Keras's order */
  keras_rnn_array recurrent_kernel;      /* (H, G * H) */
  keras_rnn_array bias;                  /* optional: (G * H), or (2, G * H) with the recurrent */
  keras_rnn_array mask;                  /* optional: (B, T) bytes, of which zero skips a step */
  keras_rnn_array input_dropout;         /* optional: (1 or G, B, F) factors */
  keras_rnn_array recurrent_dropout;     /* optional: (1 or G, B, H) factors */
} keras_rnn_problem;

typedef struct {
  int64_t batch, steps, features, units;
  int64_t saved_bytes; /* depends on the instruction set */
} keras_rnn_sizes;

typedef struct {
  keras_rnn_array outputs;             /* (B, T, H) in processing order; optional without saved */
  const keras_rnn_array* final_states; /* each (B, H) */
  keras_rnn_array saved;               /* optional: (saved_bytes), aligned to 64 bytes */
} keras_rnn_results;

typedef struct {
  /* Read. The first two are from a forward pass over the same problem. */
  keras_rnn_array outputs, saved;
  keras_rnn_array d_outputs; /* optional */
  const keras_rnn_array* d_final_states;
  /* Written, each shaped like its array in the problem. */
  keras_rnn_array d_x; /* optional */
  const keras_rnn_array* d_initial_states;
  keras_rnn_array d_kernel, d_recurrent_kernel, d_bias; /* optional together */
} keras_rnn_gradients;

/* Checks a problem's shapes and reads none of its data, which may be null while tracing. */
KERAS_RNN_API keras_rnn_status keras_rnn_measure(const keras_rnn_problem* problem,
                                                 keras_rnn_sizes* sizes);

KERAS_RNN_API keras_rnn_status keras_rnn_forward(const keras_rnn_problem* problem,
                                                 const keras_rnn_results* results);

KERAS_RNN_API keras_rnn_status keras_rnn_backward(const keras_rnn_problem* problem,
                                                  const keras_rnn_gradients* gradients);

/* Any other cell, as a step program; program/program.h describes those. It never changes once it is
 * made, so any number of threads may run it at once. */
typedef struct keras_rnn_program keras_rnn_program;

typedef struct {
  const keras_rnn_array* items;
  int64_t count;
} keras_rnn_list;

/* Each list is as long as the program declares. Axes after B and T may be split in any way. */
typedef struct {
  const char* instruction_set;
  int32_t number_bytes, go_backwards, zero_output_for_mask, threads; /* as in a problem */
  int32_t only_last_output; /* outputs and their gradients are (B, width) */
  int64_t batch, steps;
  keras_rnn_array mask; /* optional */
  keras_rnn_list parameters, inputs, initial_states;
  /* Written. There is a gradient for each parameter that has one. */
  keras_rnn_list outputs, final_states, gradients;
  /* (B, T, bytes), aligned to 64 bytes. A forward program writes it, and its gradient reads it. */
  keras_rnn_array saved;
} keras_rnn_pass;

/* What a program writes. The lists live as long as it does. */
typedef struct {
  int32_t is_backward;
  int64_t saved_width; /* in numbers */
  int64_t output_count, gradient_count;
  const int64_t* output_widths;
  const int64_t* output_timings;      /* 0: as the input, 1: one for each row, 2: as the output */
  const int64_t* gradient_parameters; /* which parameter each gradient belongs to */
} keras_rnn_program_results;

/* Refuses a program that could touch memory outside its own. */
KERAS_RNN_API keras_rnn_status keras_rnn_program_create(const void* code, size_t bytes,
                                                        keras_rnn_program** program);
KERAS_RNN_API void keras_rnn_program_destroy(keras_rnn_program* program);
KERAS_RNN_API keras_rnn_program_results
keras_rnn_program_describe(const keras_rnn_program* program);
KERAS_RNN_API keras_rnn_status keras_rnn_program_run(const keras_rnn_program* program,
                                                     const keras_rnn_pass* pass);

/* From now on, the built-in cells run on the threads of the caller's OpenMP, whose GOMP_parallel
 * this is, or again on the kernel's own if it is null. An idle OpenMP thread spins for
 * milliseconds, and would halve the speed of any other on its core. The results stay the same to
 * the bit. */
KERAS_RNN_API void keras_rnn_use_openmp(void (*parallel)(void (*)(void*), void*, unsigned,
                                                         unsigned));

/* Memory for results, aligned to 64 bytes. Large blocks are reused, which spares their page faults.
 * Returns the handle to release, or null if there is no memory. */
KERAS_RNN_API void* keras_rnn_allocate(size_t bytes, void** data);
KERAS_RNN_API void keras_rnn_release(void* handle);

#ifdef __cplusplus
}
#endif
#endif

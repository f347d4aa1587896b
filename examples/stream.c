/* Streams a model of one input and one output: raw float32 frames from stdin to stdout. */
#include <keras_rnn.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

int main(int argc, char** argv) {
#ifdef _WIN32 /* Its streams would change the bytes that look like line ends. */
  _setmode(_fileno(stdin), _O_BINARY), _setmode(_fileno(stdout), _O_BINARY);
#endif
  keras_rnn_model* model;
  keras_rnn_stream* stream;
  if (keras_rnn_model_open(argv[argc - 1], NULL, &model) ||
      keras_rnn_stream_create(model, 1, &stream))
    return fprintf(stderr, "%s\n", keras_rnn_error()), 1;
  const keras_rnn_model_info* info = keras_rnn_model_describe(model);
  const size_t taken = info->stream_inputs.items->size, given = info->stream_outputs.items->size;
  keras_rnn_buffer x = {malloc(taken * sizeof(float)), taken, KERAS_RNN_FLOAT32};
  keras_rnn_buffer y = {malloc(given * sizeof(float)), given, KERAS_RNN_FLOAT32};
  while (fread(x.data, sizeof(float), taken, stdin) == taken) {
    if (keras_rnn_stream_run(stream, 1, &x, 1, &y, 1))
      return fprintf(stderr, "%s\n", keras_rnn_error()), 1;
    fwrite(y.data, sizeof(float), given, stdout);
  }
  keras_rnn_stream_destroy(stream), keras_rnn_model_close(model), free(x.data), free(y.data);
}

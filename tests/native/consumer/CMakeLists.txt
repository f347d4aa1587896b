# An application that finds the installed library, as docs/freeze.md shows.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES C CXX)
find_package(keras_rnn REQUIRED)
add_executable(stream ../../../examples/stream.c)
target_link_libraries(stream PRIVATE keras_rnn::keras_rnn)

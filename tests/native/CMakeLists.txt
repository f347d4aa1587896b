# The C++ tests, on the kernel's own sources and flags. `run` builds and runs them.
cmake_minimum_required(VERSION 3.21)
project(keras_rnn_tests LANGUAGES CXX)
add_subdirectory(../.. kernel EXCLUDE_FROM_ALL)
set(csrc ${keras_rnn_SOURCE_DIR}/keras_rnn/kernel/csrc)

# One build of target.cc, for the instruction set of the flags, takes the place of kernel.cc's choice.
get_target_property(sources keras_rnn_core SOURCES)
list(REMOVE_ITEM sources ${csrc}/kernel.cc)
if(KERAS_RNN_INFERENCE_ONLY)
  list(APPEND sources ${csrc}/kernel.cc frozen_test.cc)
  set(target baseline)
else()
  file(GLOB tests *_test.cc)
  list(APPEND sources ${csrc}/xla/xla_handlers.cc ${tests})
  set(target tested)
endif()

add_executable(native_tests ${csrc}/target.cc ${sources} allocations.cc main.cc)
target_include_directories(native_tests PRIVATE ${csrc})
target_compile_definitions(native_tests PRIVATE
  KERAS_RNN_TARGET=${target} TEST_DATA="${PROJECT_SOURCE_DIR}/../data")
target_compile_options(native_tests PRIVATE -Wall -Wextra -Werror ${FLAGS})
target_link_options(native_tests PRIVATE ${FLAGS})
target_link_libraries(native_tests PRIVATE
  keras_rnn_flags ${CMAKE_DL_LIBS} $<$<NOT:$<PLATFORM_ID:Windows>>:-pthread>)

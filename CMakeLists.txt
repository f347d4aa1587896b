# The kernel: the C library, and for setup.py the libraries that join it to Python and frameworks.
cmake_minimum_required(VERSION 3.21)

file(STRINGS keras_rnn/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(keras_rnn VERSION ${version} LANGUAGES CXX)

option(BUILD_SHARED_LIBS "Build a shared library, and not a static one" ON)
option(KERAS_RNN_INFERENCE_ONLY "Build only what runs frozen models, with no threads" OFF)
set(KERAS_RNN_PYTHON_MODULE "" CACHE STRING "For setup.py: the file name of the Python module")

if(MSVC OR (WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"))
  # MSVC has no vector types, and on Windows GCC misaligns those on the stack.
  message(FATAL_ERROR "On Windows the kernel needs clang++, or zig through toolchain/zig.cmake")
endif()
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)  # which adds -O3
endif()

include(CheckCXXSymbolExists)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(csrc ${PROJECT_SOURCE_DIR}/keras_rnn/kernel/csrc)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Never add -march=native, which ties the binary to one machine, or -ffast-math, which loses NaN.
add_library(keras_rnn_flags INTERFACE)
target_compile_options(keras_rnn_flags INTERFACE
  -std=c++17 -ffp-contract=fast -fno-math-errno -Wno-psabi)
if(BUILD_SHARED_LIBS)
  target_compile_definitions(keras_rnn_flags INTERFACE KERAS_RNN_EXPORTS)
endif()
set(avx2_flags -mavx2 -mfma)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq)

set(sources buffer.cc common_api.cc denormals.cc division.cc kernel.cc schedule.cc
  frozen/frozen_api.cc frozen/read.cc program/parse.cc)
if(KERAS_RNN_INFERENCE_ONLY)
  list(APPEND sources one_thread.cc)
  target_compile_definitions(keras_rnn_flags INTERFACE KERAS_RNN_INFERENCE_ONLY)
else()
  list(APPEND sources api.cc chains.cc reservation.cc threads.cc program/program_api.cc)
  if(NOT WIN32)
    set(system_libraries -pthread)
  endif()
endif()
list(TRANSFORM sources PREPEND ${csrc}/)
add_library(keras_rnn_core OBJECT ${sources})
target_link_libraries(keras_rnn_core PRIVATE keras_rnn_flags)

set(instruction_sets baseline)
check_cxx_symbol_exists(__x86_64__ "" KERAS_RNN_IS_X86_64)
if(KERAS_RNN_IS_X86_64)
  list(APPEND instruction_sets avx2 avx512)
  target_compile_definitions(keras_rnn_core PRIVATE KERAS_RNN_X86_TARGETS)
endif()

# The linker keeps the first copy of an inline function from the standard library, so code that
# every processor runs must come before code built for wider vectors.
set(objects $<TARGET_OBJECTS:keras_rnn_core>)
foreach(set IN LISTS instruction_sets)
  add_library(keras_rnn_${set} OBJECT ${csrc}/target.cc)
  target_link_libraries(keras_rnn_${set} PRIVATE keras_rnn_flags)
  target_compile_definitions(keras_rnn_${set} PRIVATE KERAS_RNN_TARGET=${set})
  target_compile_options(keras_rnn_${set} PRIVATE ${${set}_flags})
  list(APPEND objects $<TARGET_OBJECTS:keras_rnn_${set}>)
endforeach()

# Hidden visibility leaves the standard library's templates exported, and another library could
# then bind to a copy for wider vectors. Windows exports only what is marked.
function(export_only target pattern)
  set(list ${CMAKE_CURRENT_BINARY_DIR}/${target}.exports)
  if(APPLE)
    file(CONFIGURE OUTPUT ${list} CONTENT "_${pattern}\n")
    target_link_options(${target} PRIVATE LINKER:-exported_symbols_list,${list})
  elseif(UNIX)
    file(CONFIGURE OUTPUT ${list} CONTENT "{ global: ${pattern}; local: *; };\n")
    target_link_options(${target} PRIVATE LINKER:--version-script=${list})
  endif()
endfunction()

add_library(keras_rnn ${objects})
add_library(keras_rnn::keras_rnn ALIAS keras_rnn)
export_only(keras_rnn "keras_rnn_*")
target_link_libraries(keras_rnn PRIVATE ${system_libraries})
configure_file(${csrc}/keras_rnn.h keras_rnn.h COPYONLY)
target_include_directories(keras_rnn INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}>)

if(NOT KERAS_RNN_PYTHON_MODULE)
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/keras_rnn)
  write_basic_package_version_file(keras_rnnConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  install(TARGETS keras_rnn EXPORT keras_rnn INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(FILES ${csrc}/keras_rnn.h TYPE INCLUDE)
  install(EXPORT keras_rnn FILE keras_rnnConfig.cmake NAMESPACE keras_rnn:: DESTINATION ${package})
  install(FILES ${PROJECT_BINARY_DIR}/keras_rnnConfigVersion.cmake DESTINATION ${package})
  return()
endif()

# All of these share the one library, and so its pool of threads.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
add_library(keras_rnn_tensorflow SHARED ${csrc}/tensorflow/tf_ops.cc)
add_library(keras_rnn_xla SHARED ${csrc}/xla/xla_handlers.cc)
add_library(keras_rnn_python SHARED ${csrc}/python/frozen_module.cc)
foreach(glue keras_rnn_tensorflow keras_rnn_xla keras_rnn_python)
  target_link_libraries(${glue} PRIVATE keras_rnn keras_rnn_flags ${CMAKE_DL_LIBS})
endforeach()
export_only(keras_rnn_tensorflow "keras_rnn_*")
export_only(keras_rnn_xla "keras_rnn_*")
export_only(keras_rnn_python "PyInit_*")

set_target_properties(keras_rnn_python PROPERTIES
  PREFIX "" OUTPUT_NAME ${KERAS_RNN_PYTHON_MODULE} SUFFIX "" EXCLUDE_FROM_ALL ON)
target_include_directories(keras_rnn_python SYSTEM PRIVATE ${KERAS_RNN_PYTHON_INCLUDES})
if(KERAS_RNN_FREE_THREADED)
  target_compile_definitions(keras_rnn_python PRIVATE Py_GIL_DISABLED=1)
else()
  target_compile_definitions(keras_rnn_python PRIVATE Py_LIMITED_API=0x030A0000)
endif()
if(WIN32)
  target_link_libraries(keras_rnn_python PRIVATE ${KERAS_RNN_PYTHON_LIBRARY})
  # Older Pythons define this only for MSVC, and would take pointers to have 32 bits.
  target_compile_definitions(keras_rnn_python PRIVATE MS_WIN64=)
elseif(APPLE)
  target_link_options(keras_rnn_python PRIVATE LINKER:-undefined,dynamic_lookup)
elseif(CMAKE_SIZEOF_VOID_P EQUAL 8)  # 32-bit Arm unwinds in another way, and zig is not used there
  target_sources(keras_rnn_python PRIVATE ${csrc}/python/thread_exit.cc)
  target_link_options(keras_rnn_python PRIVATE LINKER:--wrap=__gxx_personality_v0)
endif()

# Has CMake build with zig, the compiler that `pip install ziglang` gives. It builds for any system:
#
#   cmake -B build --toolchain toolchain/zig.cmake -DZIG=path/to/zig -DZIG_TARGET=x86_64-windows-gnu
#
# The target is never left to zig, which would choose all the instructions of this very processor.
if(NOT ZIG OR NOT ZIG_TARGET MATCHES "^([^-]+)-(linux|macos|windows)")
  message(FATAL_ERROR "Set ZIG to zig's path, and ZIG_TARGET to a name like aarch64-linux-gnu")
endif()
set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
set(system_linux Linux)
set(system_macos Darwin)
set(system_windows Windows)
set(CMAKE_SYSTEM_NAME ${system_${CMAKE_MATCH_2}})
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)

file(TO_CMAKE_PATH "${ZIG}" zig)
set(CMAKE_CXX_COMPILER ${zig} c++ -target ${ZIG_TARGET})
set(CMAKE_AR ${zig} CACHE FILEPATH "")
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
# CMake looks for these two, and never calls them here.
set(CMAKE_RC_COMPILER ${zig})
set(CMAKE_INSTALL_NAME_TOOL ${zig})

# Its first link builds the C++ library, which takes minutes, so CMake's trials only compile.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)  # its linker has no such option
set(CMAKE_CXX_STANDARD_LIBRARIES "" CACHE STRING "")  # it adds those of Windows itself
# Unlike other compilers, it writes debugging information unless it is told not to.
set(CMAKE_CXX_FLAGS_RELEASE_INIT -g0)
set(CMAKE_SHARED_LINKER_FLAGS_RELEASE_INIT -s)

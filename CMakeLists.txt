cmake_minimum_required(VERSION 3.20)
project(foretell LANGUAGES NONE)

option(FORETELL_STRICT "Treat compiler warnings as errors" OFF)
option(FORETELL_CHECK "Build the stand-alone checks instead of the Python extension" OFF)
option(FORETELL_FEW_SETS "Build only the portable kernels, and those for AVX2 or NEON" OFF)
set(FORETELL_RUNTIME_LICENSE "" CACHE FILEPATH "The notices of a C runtime that is linked in")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "Building Foretell from source needs a C++17 compiler, and none was found. Install GCC 11 or "
    "Clang 14 or later: `apt install g++` on Debian and Ubuntu, `xcode-select --install` on macOS.")
endif()
enable_language(CXX)
# The kernels use GNU's vector types, and GCC for Windows misaligns them on the stack.
if(WIN32 AND (MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows, install Foretell from a wheel, or set CXX to clang++.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# Contraction is off because it can differ between a loop's body and its tail, which changes bits.
set(flags -ffp-contract=off -fno-math-errno -Wall -Wextra $<$<BOOL:${FORETELL_STRICT}>:-Werror>)

add_library(engine STATIC
  csrc/attention.cpp csrc/batch.cpp csrc/cache.cpp csrc/decoder.cpp csrc/delta_net.cpp
  csrc/experts.cpp csrc/ggml.cpp csrc/kv_pages.cpp csrc/linear_attention.cpp csrc/mamba.cpp
  csrc/matrix.cpp csrc/platform.cpp csrc/pool.cpp csrc/processor.cpp csrc/projection.cpp
  csrc/recurrent.cpp csrc/vocabulary.cpp)
target_include_directories(engine PUBLIC csrc)
target_compile_options(engine PUBLIC ${flags})
target_link_libraries(engine PUBLIC Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels/table.cpp)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_options(${name} PRIVATE ${flags} ${ARGN})
  target_compile_definitions(${name} PRIVATE
    FORETELL_SIMD="simd/${name}.h" FORETELL_NAME="${name}" FORETELL_TABLE=${name}_kernels)
  target_sources(engine PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(skylake ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  if(NOT FORETELL_FEW_SETS)
    add_instruction_set(avxvnni ${avx2} -mavxvnni)
    add_instruction_set(skylake ${skylake})
    add_instruction_set(vnni ${skylake} -mavx512vnni)
    add_instruction_set(avx512 ${skylake} -mavx512vnni -mavx512bf16 -mavx512vbmi -mgfni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
  if(NOT FORETELL_FEW_SETS AND NOT APPLE)
    add_instruction_set(i8mm -march=armv8.2-a+dotprod+i8mm+bf16)
  endif()
endif()
target_compile_definitions(engine PRIVATE $<$<BOOL:${FORETELL_FEW_SETS}>:FORETELL_FEW_SETS>)

if(FORETELL_CHECK)
  foreach(program check fuzz)
    add_executable(${program} tests/backends/native/${program}.cpp)
    target_link_libraries(${program} PRIVATE engine)
  endforeach()
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE csrc/module.cpp)
  target_link_libraries(_core PRIVATE engine)
  install(TARGETS _core LIBRARY DESTINATION foretell/backends/native)

  # A wheel carries the notices of what is linked into it. nanobind links in robin-map.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import files
print(next(f for f in files('nanobind') if f.name == 'LICENSE').locate().as_posix(), end='')"
    OUTPUT_VARIABLE nanobind_license COMMAND_ERROR_IS_FATAL ANY)
  file(READ ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h header)
  string(REGEX MATCH "^[^#]*" notice "${header}")
  file(WRITE ${CMAKE_BINARY_DIR}/robin-map "${notice}")
  set(notices ${SKBUILD_METADATA_DIR}/licenses)
  install(FILES ${nanobind_license} DESTINATION ${notices} RENAME nanobind)
  install(FILES ${CMAKE_BINARY_DIR}/robin-map DESTINATION ${notices})
  if(FORETELL_RUNTIME_LICENSE)
    install(FILES ${FORETELL_RUNTIME_LICENSE} DESTINATION ${notices} RENAME runtime)
  endif()
endif()

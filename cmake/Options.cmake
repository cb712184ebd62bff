# Build options, languages and compiler flags.

include(CheckLanguage)
include(GNUInstallDirs)

option(BITSIFT_CUDA "Build the CUDA back end, if a CUDA 13 compiler is found" ON)
option(BITSIFT_TESTS "Build the tests and benchmarks" ON)
option(BITSIFT_AVX512 "On x86-64, build the CPU kernels for AVX-512 too" ON)
option(BITSIFT_UNITY "Compile a library as one unit: quicker from scratch, slower after an edit" ON)
option(BITSIFT_PRECOMPILE "Precompile the library headers that most units include" OFF)
option(BITSIFT_FORBID_SPILLS "Fail if a CUDA kernel spills or uses local memory" OFF)
option(BITSIFT_FUZZ "Instrument for libFuzzer and build its targets; needs Clang" OFF)
set(BITSIFT_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A compiler that fuses a multiply and an add where it likes would round the same sum differently
# in kernels of different tile sizes, and results would then depend on the batch.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")

# Arm's plain char is unsigned. With this, code that reads bytes behaves there as it was tested. GCC
# also notes each function whose calling convention was different before GCC 10.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsigned-char;-Wno-psabi>")
endif()

# __FILE__ is then a path from the root, the same in every checkout.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>)

if(BITSIFT_TESTS)
  add_compile_definitions($<$<COMPILE_LANGUAGE:CXX>:BITSIFT_DCHECKS>)
endif()

if(BITSIFT_SANITIZE)
  add_compile_options(-fsanitize=${BITSIFT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${BITSIFT_SANITIZE})
endif()

if(BITSIFT_FUZZ)
  # Higher levels take much longer to compile with this much instrumentation.
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
  add_compile_options(-fsanitize=fuzzer-no-link
                      -fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/tests/fuzz/unguided.txt)
  # The library's own checks see an index past size() that is still within the allocation.
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM)
  # With a base folder, checkouts share their cache entries.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE_PROGRAM})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

set(BITSIFT_HAS_CUDA OFF)
if(BITSIFT_CUDA)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    # Asked first, as enabling the language fails on a compiler that lacks one of the architectures.
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
    string(REGEX MATCH "release ([0-9.]+)" nvcc_release "${nvcc_banner}")
    if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL 13)
      set(CMAKE_CUDA_ARCHITECTURES "80;89;90a" CACHE STRING "GPU architectures")
      set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
      enable_language(CUDA)
      set(BITSIFT_HAS_CUDA ON)
      # CMake 3.25 ignores CMAKE_CUDA_STANDARD 20.
      add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;-lineinfo>")
      # Line tables are over half of the machine code's bytes. The PTX keeps its own.
      add_compile_options(
        "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<CONFIG:Release>>:-Xptxas=--suppress-debug-info>")
    else()
      message(WARNING "CUDA ${nvcc_release} is older than 13: building without it")
    endif()
  endif()
endif()
message(STATUS "CUDA back end: ${BITSIFT_HAS_CUDA}")

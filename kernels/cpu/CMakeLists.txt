# bitsift_vector_code(NAME LANES [INTEGER_GEMM] flag...)
#
# Compiles vector/, or only its integer GEMM, for one instruction set, into the namespace
# bitsift::cpu::NAME.
function(bitsift_vector_code name lanes)
  cmake_parse_arguments(PARSE_ARGV 2 arg INTEGER_GEMM "" "")
  set(hot attention.cc float_gemm.cc integer_gemm.cc)
  set(others bounds.cc convolution.cc elementwise.cc entries.cc heads.cc inputs.cc linear.cc
             recurrence.cc sample.cc shortlist.cc scale_reader.cc)
  if(arg_INTEGER_GEMM)
    set(hot integer_gemm.cc)
    set(others scale_reader.cc)
  endif()
  list(TRANSFORM hot PREPEND ${PROJECT_SOURCE_DIR}/kernels/cpu/vector/)
  list(TRANSFORM others PREPEND ${PROJECT_SOURCE_DIR}/kernels/cpu/vector/)
  bitsift_library(cpu_${name} SOURCES ${hot} ${others} PUBLIC bitsift_backend)
  # The compiler inlines less in a larger unit.
  set_source_files_properties(${hot} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  # A precompiled header serves only the instruction set that it was compiled for.
  set_target_properties(bitsift_cpu_${name} PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
  target_compile_definitions(bitsift_cpu_${name} PRIVATE BITSIFT_ISA=${name} BITSIFT_LANES=${lanes})
  # Optimized in every build type: simd.h says why nothing may be left out of line.
  target_compile_options(bitsift_cpu_${name} PRIVATE -O2 -fno-math-errno ${arg_UNPARSED_ARGUMENTS})
endfunction()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
bitsift_library(cpu SOURCES ${sources} PUBLIC bitsift_backend)
# A specialization of Plan or Run may not follow the use of it in one unit.
set_source_files_properties(cpu_backend.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Its plain loops are worth vectorising.
target_compile_options(bitsift_cpu PRIVATE -O3)

bitsift_vector_code(portable 4)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  bitsift_vector_code(avx2 8 -march=x86-64-v3)
  bitsift_vector_code(avxvnni 8 INTEGER_GEMM -march=x86-64-v3 -mavxvnni)
  if(BITSIFT_AVX512)
    # Every processor with AVX-512 has PREFETCHW. GCC 12's own AVX-512 header sets off the warning.
    set(v4 -march=x86-64-v4 -mprfchw $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
    bitsift_vector_code(avx512bw 16 ${v4} -DBITSIFT_NO_VNNI)
    bitsift_vector_code(avx512 16 INTEGER_GEMM ${v4} -mavx512vnni)
    target_compile_definitions(bitsift_cpu PRIVATE BITSIFT_AVX512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  bitsift_vector_code(neon 4 -march=armv8.2-a+dotprod)
  bitsift_vector_code(i8mm 4 INTEGER_GEMM -march=armv8.2-a+dotprod+i8mm)
endif()

# Installing and testing go through this list too.
get_directory_property(vector_libraries BUILDSYSTEM_TARGETS)
list(REMOVE_ITEM vector_libraries bitsift_cpu)
target_link_libraries(bitsift_cpu PRIVATE ${vector_libraries})
set_target_properties(bitsift_cpu PROPERTIES VECTOR_LIBRARIES "${vector_libraries}")

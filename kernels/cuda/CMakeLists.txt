if(NOT BITSIFT_HAS_CUDA)
  bitsift_library(cuda SOURCES runtime/no_cuda.cc PUBLIC bitsift_backend)
  return()
endif()

# Debian 12's CMake fails unless it finds this library, which CUDA 13 has dropped.
set(CUDA_nvToolsExt_LIBRARY unused CACHE INTERNAL "")
# Global, so that the benchmarks and the install rules see the toolkit's targets too.
find_package(CUDAToolkit REQUIRED GLOBAL)

# These take less time than their headers. CMake unites CUDA files itself only from 3.31.
set(small attention/attention_f32.cu attention/attention_merge.cu attention/kv_write.cu
          logits/logits.cu logits/sample.cu
          weights/decode.cu weights/repack.cu)
set(united ${small})
if(BITSIFT_UNITY)
  list(TRANSFORM small REPLACE ".+" "#include \"kernels/cuda/\\0\"\n")
  string(CONCAT includes ${small})
  set(small ${CMAKE_CURRENT_BINARY_DIR}/small_kernels.cu)
  file(CONFIGURE OUTPUT ${small} CONTENT "${includes}")
endif()

set(large linear/narrow_linear.cu linear/wide_linear.cu linear/hopper_linear.cu)
file(GLOB_RECURSE others CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc *.cu)
list(REMOVE_ITEM others ${large} ${united} runtime/no_cuda.cc)

bitsift_library(cuda
  SOURCES ${large} ${others} ${small}  # the large ones first, as they take longest
  PUBLIC bitsift_backend CUDA::cudart
  PRIVATE bitsift_reference ${CMAKE_DL_LIBS})
# Unless told otherwise, CMake 3.25.1 borrows CXX_STANDARD for CUDA and finds no flag for it.
set_target_properties(bitsift_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED OFF)
target_compile_options(bitsift_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size>")
if(BITSIFT_FORBID_SPILLS)
  set_source_files_properties(${large} PROPERTIES
    COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error")
endif()

# PTX for sm_90a runs on no other GPU. Newer ones compile the PTX of a plain architecture. A list
# with -real in it asks for machine code alone.
set(portable_architectures ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER portable_architectures INCLUDE REGEX "^[0-9]+(-virtual)?$|-real$|^all")
if(NOT portable_architectures)
  set_property(TARGET bitsift_cuda APPEND PROPERTY CUDA_ARCHITECTURES 80-virtual)
endif()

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
          attention/latent_pairs.cu linear/cublas_gemm.cu logits/logits.cu logits/sample.cu
          weights/repack.cu)
set(united ${small})
if(BITSIFT_UNITY)
  list(TRANSFORM small REPLACE ".+" "#include \"kernels/cuda/\\0\"\n")
  string(CONCAT includes ${small})
  set(small ${CMAKE_CURRENT_BINARY_DIR}/small_kernels.cu)
  file(CONFIGURE OUTPUT ${small} CONTENT "${includes}")
endif()

function(bitsift_forbid_spills)
  if(BITSIFT_FORBID_SPILLS)
    set_source_files_properties(${ARGN} PROPERTIES
      COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error")
  endif()
endfunction()

# bitsift_gemm_units(VARIABLE NAME COUNT kernel...)
#
# Writes the source files NAME_0.cu and on, and lists them in VARIABLE. Each has the GEMM kernels of
# some decoders, so that they build in parallel. linear/gemm.h has the same counts.
function(bitsift_gemm_units variable name count)
  math(EXPR last "${count} - 1")
  foreach(unit RANGE ${last})
    set(content "")
    foreach(kernel IN LISTS ARGN)
      string(REGEX REPLACE "(.)([A-Z])" "\\1_\\2" header ${kernel})
      string(TOLOWER ${header} header)
      string(APPEND content "#include \"kernels/cuda/linear/${header}.cuh\"\n"
             "template void bitsift::gpu::Launch${kernel}<${unit}>("
             "const Queue&, const Gemm&, const SplitKWorkspace&);\n")
    endforeach()
    file(CONFIGURE OUTPUT ${name}_${unit}.cu CONTENT "${content}")
    list(APPEND units ${CMAKE_CURRENT_BINARY_DIR}/${name}_${unit}.cu)
  endforeach()
  bitsift_forbid_spills(${units})
  set(${variable} ${units} PARENT_SCOPE)
endfunction()

function(bitsift_cuda_options target)
  # Unless told otherwise, CMake 3.25.1 borrows CXX_STANDARD for CUDA and finds no flag for it.
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED OFF)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size>")
endfunction()

bitsift_gemm_units(mma_units mma_gemm 4 SmallBatchGemm TiledGemm)
file(GLOB_RECURSE others CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc *.cu)
list(REMOVE_ITEM others ${united} runtime/no_cuda.cc)

bitsift_library(cuda
  SOURCES ${mma_units} ${others} ${small}  # the units first, as they take longest
  PUBLIC bitsift_backend CUDA::cudart
  PRIVATE bitsift_reference ${CMAKE_DL_LIBS})
bitsift_cuda_options(bitsift_cuda)
bitsift_forbid_spills(recurrent/convolution.cu recurrent/recurrence.cu rows/gates.cu)
bitsift_forbid_spills(attention/attention_decode.cu attention/attention_prefill.cu
                      attention/latent_f16.cu)
# A specialization of Plan or Run may not follow the use of it in one unit.
set_source_files_properties(runtime/cuda_backend.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Only sm_90a has wgmma, and only a whole target can have architectures of its own.
set(hopper_architectures ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER hopper_architectures INCLUDE REGEX "^90a")
if(hopper_architectures)
  bitsift_gemm_units(hopper_units hopper_gemm 2 HopperGemm)
  add_library(bitsift_cuda_hopper OBJECT ${hopper_units})
  target_link_libraries(bitsift_cuda_hopper PRIVATE bitsift_backend CUDA::cudart)
  set_target_properties(bitsift_cuda_hopper PROPERTIES CUDA_ARCHITECTURES "${hopper_architectures}")
  bitsift_cuda_options(bitsift_cuda_hopper)
  target_sources(bitsift_cuda PRIVATE $<TARGET_OBJECTS:bitsift_cuda_hopper>)
  target_compile_definitions(bitsift_cuda PRIVATE BITSIFT_HOPPER_GEMM)
endif()

# PTX for sm_90a runs on no other GPU. Newer ones compile the PTX of a plain architecture. A list
# with -real in it asks for machine code alone.
set(portable_architectures ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER portable_architectures INCLUDE REGEX "^[0-9]+(-virtual)?$|-real$|^all")
if(NOT portable_architectures)
  set_property(TARGET bitsift_cuda APPEND PROPERTY CUDA_ARCHITECTURES 80-virtual)
endif()

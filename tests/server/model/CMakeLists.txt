bitsift_library(model_fixtures
  SOURCES drafts/guesses.cc every_token.cc fixtures.cc
  PUBLIC bitsift_devices bitsift_kernel_cases bitsift_model bitsift_reference bitsift_testing)
target_compile_options(bitsift_model_fixtures PRIVATE -O0)

bitsift_test(model SOURCES forward_test.cc head_rounding_test.cc kv_format_test.cc loading_test.cc
                   selective_test.cc state_layout_test.cc
             LIBRARIES bitsift_checkpoint bitsift_model_fixtures)
target_sources(gpu_test PRIVATE gpu_model_test.cc gpu_counts_test.cc)
target_link_libraries(gpu_test PRIVATE bitsift_model_fixtures)

target_sources(model_test PRIVATE every_format_test.cc families_test.cc fit_test.cc head_copy_test.cc
                                  importers_test.cc)
target_sources(gpu_test PRIVATE gpu_importers_test.cc)

target_sources(model_test PRIVATE drafts/draft_model_test.cc drafts/mtp_test.cc)
target_sources(gpu_test PRIVATE drafts/gpu_drafts_test.cc)

if(BITSIFT_HAS_CUDA)
  target_sources(gpu_test PRIVATE cuda/steps_test.cc)
  foreach(counted cudaGraphLaunch cudaLaunchKernelExC cudaMemcpyAsync __cudaPushCallConfiguration)
    target_link_options(gpu_test PRIVATE LINKER:--wrap=${counted})
  endforeach()
endif()

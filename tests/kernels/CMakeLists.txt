bitsift_library(kernel_cases SOURCES cases.cc device_data.cc problems.cc PUBLIC bitsift_backend)
target_compile_options(bitsift_kernel_cases PRIVATE -O1)

# An object library, since nothing refers to the tests that it registers.
add_library(bitsift_backend_suite OBJECT backend_suite.cc rescore_suite.cc selective_suite.cc)
target_link_libraries(bitsift_backend_suite
  PUBLIC bitsift_cpu bitsift_kernel_cases bitsift_reference bitsift_testing)
target_compile_options(bitsift_backend_suite PRIVATE -O0)
bitsift_unite(bitsift_backend_suite)

bitsift_test(quant SOURCES dither_test.cc quant_test.cc reference_test.cc
             LIBRARIES bitsift_kernel_cases bitsift_reference)

bitsift_test(cpu SOURCES cpu_test.cc LIBRARIES bitsift_backend_suite)
if(TARGET bitsift_cpu_avx2)
  bitsift_vector_code(emulated_avx512 16 -march=x86-64-v3 -O1 -Wno-psabi
                      -include ${CMAKE_CURRENT_SOURCE_DIR}/emulated_avx512.h)
  target_link_libraries(cpu_test PRIVATE bitsift_cpu_emulated_avx512)
  target_compile_definitions(cpu_test PRIVATE BITSIFT_EMULATED_AVX512)
endif()
# Sanitizers keep functions out of line.
if(NOT BITSIFT_SANITIZE)
  get_target_property(libraries bitsift_cpu VECTOR_LIBRARIES)
  list(REMOVE_ITEM libraries bitsift_cpu_portable)
  foreach(library IN LISTS libraries)
    string(REPLACE bitsift_cpu_ "" isa ${library})
    add_test(NAME InstructionSets.Only_${isa}_CodeIsCompiledForIt
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
                     -DLIBRARY=$<TARGET_FILE:${library}>
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
    add_test(NAME InstructionSets.The_${isa}_ProductsKeepTheirPrefetches
             COMMAND ${CMAKE_COMMAND} -DOBJDUMP=${CMAKE_OBJDUMP} -DLIBRARY=$<TARGET_FILE:${library}>
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/check_prefetches.cmake)
  endforeach()
endif()

# Other folders add their GPU tests to this program: each program holds a copy of all the kernels,
# and the bundle has little room.
bitsift_test(gpu SOURCES gpu_test.cc LIBRARIES bitsift_backend_suite bitsift_cuda LABELS gpu)

# Built here too, so that the linter knows how.
add_executable(dequantize_example ${PROJECT_SOURCE_DIR}/examples/dequantize/dequantize.cc)
target_link_libraries(dequantize_example PRIVATE bitsift_devices)
if(NOT BITSIFT_SANITIZE)
  add_test(NAME KernelLibrary.TheExampleBuildsAgainstAnInstallation
           COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR}
                   -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/dequantize
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_install.cmake)
  set_tests_properties(KernelLibrary.TheExampleBuildsAgainstAnInstallation PROPERTIES
    PASS_REGULAR_EXPRESSION "5.00 2.00 5.00 and 1 rejected")
endif()

add_subdirectory(attention)
add_subdirectory(cuda)
add_subdirectory(logits)
add_subdirectory(recurrent)

bitsift_test(quantize SOURCES basis_test.cc evaluate_test.cc families_test.cc methods_test.cc
                              quantizer_test.cc
             LIBRARIES bitsift_model_fixtures bitsift_quantize)
target_sources(gpu_test PRIVATE gpu_quantizer_test.cc)
target_link_libraries(gpu_test PRIVATE bitsift_quantize)

bitsift_test(gguf SOURCES architectures_test.cc every_token_test.cc gguf_test.cc
             LIBRARIES bitsift_hub bitsift_model_fixtures bitsift_text)
target_sources(gpu_test PRIVATE gpu_gguf_test.cc)
target_link_libraries(gpu_test PRIVATE bitsift_hub)

add_executable(check_vocabularies check_vocabularies.cc)
target_link_libraries(check_vocabularies PRIVATE bitsift_checkpoint bitsift_text)

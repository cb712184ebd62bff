add_library(bitsift_engine INTERFACE)
target_link_libraries(bitsift_engine INTERFACE bitsift_backend bitsift_text absl::time)

add_subdirectory(quant)

bitsift_library(backend SOURCES host_backend.cc PUBLIC bitsift_quant)

add_subdirectory(reference)
add_subdirectory(cuda)

find_library(GRPC_REFLECTION_LIBRARY grpc++_reflection REQUIRED)

bitsift_library(api
  SOURCES dispatcher.cc grpc_server.cc inference_service.cc listen_address.cc messages.cc
          worker_pool.cc
  PUBLIC bitsift_engine bitsift_proto absl::synchronization absl::time
  PRIVATE ${GRPC_REFLECTION_LIBRARY})

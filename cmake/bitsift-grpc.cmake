# Adds the target bitsift::grpc, for gRPC's C++ library. The installed client library reads it too.
#
# gRPC's own package configuration wants every language's plugin, and Debian 12's pkg-config takes
# 20 s to resolve its dependencies.
if(NOT TARGET bitsift::grpc)
  add_library(bitsift::grpc INTERFACE IMPORTED GLOBAL)
  find_path(BITSIFT_GRPC_HEADERS grpcpp/grpcpp.h REQUIRED)
  target_include_directories(bitsift::grpc INTERFACE ${BITSIFT_GRPC_HEADERS})
  foreach(library IN ITEMS grpc++ grpc gpr)
    find_library(BITSIFT_LIBRARY_${library} ${library} REQUIRED)
    target_link_libraries(bitsift::grpc INTERFACE ${BITSIFT_LIBRARY_${library}})
  endforeach()
  # Its headers call into these.
  target_link_libraries(bitsift::grpc INTERFACE absl::cord absl::status absl::synchronization)
endif()

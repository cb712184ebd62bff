# find_package(bitsift-client) gives the target bitsift::client.
include(CMakeFindDependencyMacro)
find_dependency(absl)
find_dependency(Protobuf MODULE)
include(${CMAKE_CURRENT_LIST_DIR}/bitsift-grpc.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/bitsift-client-targets.cmake)

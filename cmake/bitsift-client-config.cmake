# find_package(bitsift-client) gives the target bitsift::client.
include(CMakeFindDependencyMacro)
find_dependency(absl)
find_dependency(Protobuf MODULE)
find_dependency(PkgConfig)
pkg_check_modules(GRPC REQUIRED QUIET IMPORTED_TARGET grpc++)
include(${CMAKE_CURRENT_LIST_DIR}/bitsift-client-targets.cmake)

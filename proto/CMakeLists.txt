# Debian's Protobuf has no package configuration, and gRPC's wants every language's plugin.
find_package(Protobuf MODULE REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET GLOBAL grpc++)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(out ${CMAKE_CURRENT_BINARY_DIR})
set(inference ${out}/bitsift/v1/inference)
set(health ${out}/grpc/health/v1/health)

add_custom_command(
  OUTPUT ${inference}.pb.cc ${inference}.pb.h ${inference}.grpc.pb.cc ${inference}.grpc.pb.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} --grpc_out=${out}
          --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} bitsift/v1/inference.proto
  DEPENDS bitsift/v1/inference.proto)
add_custom_command(
  OUTPUT ${health}.pb.cc ${health}.pb.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out}
          grpc/health/v1/health.proto
  DEPENDS grpc/health/v1/health.proto)

bitsift_library(proto
  SOURCES ${inference}.pb.cc ${inference}.grpc.pb.cc ${health}.pb.cc
  PUBLIC protobuf::libprotobuf PkgConfig::GRPC)
target_include_directories(bitsift_proto SYSTEM PUBLIC ${out})

# Debian's Protobuf has no package configuration, and gRPC's wants every language's plugin.
find_package(Protobuf MODULE REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET GLOBAL grpc++)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(out ${CMAKE_CURRENT_BINARY_DIR})
set(generated "")
foreach(name IN ITEMS bitsift/v1/inference bitsift/v1/admin grpc/health/v1/health
                      grpc/reflection/v1/reflection grpc/reflection/v1alpha/reflection
                      inference/kserve)
  set(stem ${out}/${name})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} --grpc_out=${out}
            --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${name}.proto
    DEPENDS ${name}.proto)
  list(APPEND generated ${stem}.pb.cc ${stem}.grpc.pb.cc)
endforeach()

# Apart, since a program that links our client may have its own copy of these names.
set(server_only ${generated})
list(FILTER server_only INCLUDE REGEX "/(kserve|reflection|health\\.grpc)\\.[a-z.]+$")
list(REMOVE_ITEM generated ${server_only})

bitsift_library(proto APART
  SOURCES ${generated}
  PUBLIC protobuf::libprotobuf PkgConfig::GRPC)
target_include_directories(bitsift_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)

bitsift_library(server_proto APART SOURCES ${server_only} PUBLIC bitsift_proto)
target_compile_options(bitsift_server_proto PRIVATE -O1)

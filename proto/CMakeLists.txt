# Debian's Protobuf has no package configuration.
find_package(Protobuf MODULE REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/bitsift-grpc.cmake)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(out ${CMAKE_CURRENT_BINARY_DIR})
foreach(name IN ITEMS bitsift/v1/inference bitsift/v1/admin grpc/health/v1/health
                      grpc/reflection/v1/reflection grpc/reflection/v1alpha/reflection
                      inference/kserve)
  set(stem ${out}/${name})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} --grpc_out=${out}
            --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${name}.proto
    DEPENDS ${name}.proto)
  list(APPEND generated ${stem}.pb.cc)
endforeach()
# With a target of its own, protoc waits for no library.
add_custom_target(generate_protos DEPENDS ${generated})

# proto_library(NAME generated-file...)
#
# Adds the library bitsift_NAME, of one unit. Every file from protoc has two static arrays of the
# same names, so macros rename them, which CMake's own unity builds cannot do.
function(proto_library name)
  set(text "#include <google/protobuf/generated_message_reflection.h>\n")
  foreach(file IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER ${file} suffix)
    foreach(array IN ITEMS schemas file_default_instances)
      string(APPEND text "#undef ${array}\n#define ${array} ${array}_${suffix}\n")
    endforeach()
    string(APPEND text "#include \"${file}\"\n")
  endforeach()
  file(CONFIGURE OUTPUT ${name}.pb.cc CONTENT "${text}")
  list(TRANSFORM ARGN PREPEND ${out}/)
  set_source_files_properties(${ARGN} PROPERTIES HEADER_FILE_ONLY ON)
  bitsift_library(${name} APART SOURCES ${out}/${name}.pb.cc ${ARGN})
  add_dependencies(bitsift_${name} generate_protos)
endfunction()

proto_library(proto bitsift/v1/inference.pb.cc bitsift/v1/inference.grpc.pb.cc
                    bitsift/v1/admin.pb.cc bitsift/v1/admin.grpc.pb.cc)
target_link_libraries(bitsift_proto PUBLIC protobuf::libprotobuf bitsift::grpc)
target_include_directories(bitsift_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)

# A program that links our client may have its own copy of any of the files below. So the one that
# the client needs is an object by itself, and the others are another library.
target_sources(bitsift_proto PRIVATE ${out}/grpc/health/v1/health.pb.cc)
proto_library(server_proto
  grpc/health/v1/health.grpc.pb.cc inference/kserve.pb.cc inference/kserve.grpc.pb.cc
  grpc/reflection/v1/reflection.pb.cc grpc/reflection/v1/reflection.grpc.pb.cc
  grpc/reflection/v1alpha/reflection.pb.cc grpc/reflection/v1alpha/reflection.grpc.pb.cc)
target_link_libraries(bitsift_server_proto PUBLIC bitsift_proto)
target_compile_options(bitsift_server_proto PRIVATE -O1)

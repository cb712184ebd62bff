# What `cmake --install` copies.

install(TARGETS bitsift RUNTIME COMPONENT program)
install(DIRECTORY proto/ DESTINATION ${CMAKE_INSTALL_DATADIR}/bitsift/proto COMPONENT program
        FILES_MATCHING PATTERN "*.proto")
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} COMPONENT program)

if(BITSIFT_HAS_CUDA)
  # With its own copy of the CUDA runtime, the program starts on machines that have no toolkit.
  # The copy is in a folder where no other program finds it.
  find_package(CUDAToolkit REQUIRED)
  set(private_folder lib/bitsift)
  file(REAL_PATH ${CUDA_cudart_LIBRARY} cuda_runtime)
  install(FILES ${cuda_runtime} DESTINATION ${private_folder} COMPONENT program
          RENAME libcudart.so.${CUDAToolkit_VERSION_MAJOR})
  file(RELATIVE_PATH from_program ${CMAKE_INSTALL_FULL_BINDIR}
       ${CMAKE_INSTALL_PREFIX}/${private_folder})

  # cuBLASLt is too large to copy, and is opened from the toolkit. New tags make this a RUNPATH,
  # which LD_LIBRARY_PATH can override, and not an RPATH, which it cannot.
  set_target_properties(bitsift PROPERTIES
    INSTALL_RPATH "$ORIGIN/${from_program};${CUDAToolkit_LIBRARY_DIR}")
  target_link_options(bitsift PRIVATE LINKER:--enable-new-dtags)
  # To make room for that path CMake would pad the built program's with empty entries, and the
  # loader takes those for the current folder.
  set_target_properties(bitsift PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
endif()

# The kernel library, as the package bitsift.
add_library(kernels INTERFACE)
target_link_libraries(kernels INTERFACE bitsift_devices)
target_compile_features(kernels INTERFACE cxx_std_20)
get_target_property(vector_libraries bitsift_cpu VECTOR_LIBRARIES)
set(kernel_targets kernels bitsift_backend bitsift_base bitsift_cpu ${vector_libraries}
                   bitsift_cuda bitsift_devices bitsift_quant bitsift_reference)
set(include_folder ${CMAKE_INSTALL_INCLUDEDIR}/bitsift)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/bitsift)
install(TARGETS ${kernel_targets} EXPORT bitsift-targets ARCHIVE COMPONENT kernels
        INCLUDES DESTINATION ${include_folder})
install(EXPORT bitsift-targets NAMESPACE bitsift:: DESTINATION ${package_folder} COMPONENT kernels)
configure_file(cmake/bitsift-config.cmake.in bitsift-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/bitsift-config.cmake DESTINATION ${package_folder}
        COMPONENT kernels)
foreach(header IN ITEMS base/check.h base/status.h base/thread_pool.h kernels/backend.h kernels/devices.h
                        kernels/sampling.h kernels/quant/codec.h
                        kernels/quant/quant_params.h kernels/quant/quant_matrix.h
                        kernels/quant/quantize.h kernels/gpu_options.h kernels/weights.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${include_folder}/${folder} COMPONENT kernels)
endforeach()
install(DIRECTORY kernels/ops DESTINATION ${include_folder}/kernels COMPONENT kernels)

# The client library, as the package bitsift-client. It needs neither the kernels nor CUDA.
set(client_folder ${CMAKE_INSTALL_LIBDIR}/cmake/bitsift-client)
set_target_properties(bitsift_client PROPERTIES EXPORT_NAME client)
target_compile_features(bitsift_client INTERFACE cxx_std_20)
install(TARGETS bitsift_client bitsift_proto EXPORT bitsift-client-targets ARCHIVE COMPONENT client
        INCLUDES DESTINATION ${include_folder})
install(EXPORT bitsift-client-targets NAMESPACE bitsift:: DESTINATION ${client_folder}
        COMPONENT client)
install(FILES cmake/bitsift-client-config.cmake cmake/bitsift-grpc.cmake
        DESTINATION ${client_folder} COMPONENT client)
install(FILES clients/cpp/client.h clients/cpp/client_options.h
        DESTINATION ${include_folder}/clients/cpp COMPONENT client)
install(FILES ${PROJECT_BINARY_DIR}/proto/bitsift/v1/admin.pb.h
              ${PROJECT_BINARY_DIR}/proto/bitsift/v1/inference.pb.h
        DESTINATION ${include_folder}/bitsift/v1 COMPONENT client)

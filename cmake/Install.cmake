# What `cmake --install` copies.

install(TARGETS bitsift RUNTIME)
install(DIRECTORY proto/ DESTINATION ${CMAKE_INSTALL_DATADIR}/bitsift/proto
        FILES_MATCHING PATTERN "*.proto")
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

if(BITSIFT_HAS_CUDA)
  # With the CUDA runtime beside it, the program starts on machines that have no toolkit.
  find_package(CUDAToolkit REQUIRED)
  file(REAL_PATH ${CUDA_cudart_LIBRARY} cuda_runtime)
  install(FILES ${cuda_runtime} TYPE BIN RENAME libcudart.so.${CUDAToolkit_VERSION_MAJOR})

  # cuBLASLt is too large to copy, and is opened from the toolkit. New tags make this a RUNPATH,
  # which LD_LIBRARY_PATH can override, and not an RPATH, which it cannot.
  set_target_properties(bitsift PROPERTIES INSTALL_RPATH "$ORIGIN;${CUDAToolkit_LIBRARY_DIR}")
  target_link_options(bitsift PRIVATE LINKER:--enable-new-dtags)
  # To make room for that path CMake would pad the built program's with empty entries, and the
  # loader takes those for the current folder.
  set_target_properties(bitsift PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
endif()

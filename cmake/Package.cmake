# What `cpack` makes: a .deb and a tarball of the program, without the kernel library.

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} ${PROJECT_NAME} program /)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_STRIP_FILES ON)

set(CPACK_PACKAGE_NAME bitsift)
if(BITSIFT_HAS_CUDA)
  # It also runs on the CPU, so it can stand in for the other.
  set(CPACK_PACKAGE_NAME bitsift-cuda)
  set(CPACK_DEBIAN_PACKAGE_PROVIDES bitsift)
  set(CPACK_DEBIAN_PACKAGE_CONFLICTS bitsift)
  set(CPACK_DEBIAN_PACKAGE_REPLACES bitsift)
endif()
set(CPACK_PACKAGE_FILE_NAME ${CPACK_PACKAGE_NAME}-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The bitsift authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "gRPC server for quantized language models")
set(CPACK_PACKAGE_DESCRIPTION
    "Keeps weights packed in memory, and decodes them on their way into the\nmultiplication.")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# dpkg-shlibdeps finds the libraries' packages. Downloads need certificates too.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)

# Its default would pack the build folders and .venv along with the sources.
set(CPACK_SOURCE_IGNORE_FILES "^${PROJECT_SOURCE_DIR}/(build[^/]*|\\\\.git|\\\\.venv)/")

include(CPack)

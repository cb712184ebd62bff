find_package(OpenSSL 3 REQUIRED)
find_package(ZLIB REQUIRED)
find_path(BOOST_HEADERS boost/beast/http/parser.hpp REQUIRED)

# The page's files are a library of their own, so that editing one recompiles nothing else.
file(GLOB page_files CONFIGURE_DEPENDS
     page/static/*.css page/static/*.html page/static/*.js page/static/*.svg)
set(embed_page ${PROJECT_SOURCE_DIR}/cmake/EmbedPage.cmake)
add_custom_command(
  OUTPUT page_files.cc
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=page_files.cc "-DFILES=${page_files}" -P ${embed_page}
  DEPENDS ${page_files} ${embed_page}
  VERBATIM)
bitsift_library(page_files APART SOURCES ${CMAKE_CURRENT_BINARY_DIR}/page_files.cc)
set_target_properties(bitsift_page_files PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

bitsift_library(api
  PUBLIC bitsift_proto bitsift_serving
  PRIVATE bitsift_page_files bitsift_server_proto OpenSSL::SSL ZLIB::ZLIB)
target_include_directories(bitsift_api SYSTEM PRIVATE ${BOOST_HEADERS})
target_compile_definitions(bitsift_api PRIVATE BITSIFT_VERSION="${PROJECT_VERSION}")

find_package(OpenSSL 3 REQUIRED)
find_package(ZLIB REQUIRED)
find_path(BOOST_HEADERS boost/beast/http/parser.hpp REQUIRED)

bitsift_library(api
  PUBLIC bitsift_proto bitsift_serving
  PRIVATE bitsift_server_proto OpenSSL::SSL ZLIB::ZLIB)
target_include_directories(bitsift_api SYSTEM PRIVATE ${BOOST_HEADERS})
target_compile_definitions(bitsift_api PRIVATE BITSIFT_VERSION="${PROJECT_VERSION}")

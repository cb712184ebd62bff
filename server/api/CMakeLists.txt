find_library(GRPC_REFLECTION_LIBRARY grpc++_reflection REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_path(BOOST_HEADERS boost/beast/http/parser.hpp REQUIRED)

# The parts that need neither gRPC nor Boost.
bitsift_library(serving
  SOURCES call_log.cc dispatcher.cc health.cc http_routes.cc keys.cc listen_address.cc listener.cc
          live_calls.cc log.cc metrics.cc model_admin.cc tls.cc worker_pool.cc
  PUBLIC bitsift_engine absl::flat_hash_map absl::synchronization absl::time
  PRIVATE OpenSSL::Crypto)

bitsift_library(http SOURCES http_server.cc PUBLIC bitsift_serving PRIVATE OpenSSL::SSL)
target_include_directories(bitsift_http SYSTEM PRIVATE ${BOOST_HEADERS})
# Probes and scrapes are rare, and optimizing Asio doubles the time to compile it.
target_compile_options(bitsift_http PRIVATE -Og)

bitsift_library(api
  SOURCES admin_service.cc grpc_call.cc grpc_server.cc inference_service.cc messages.cc
  PUBLIC bitsift_proto bitsift_serving
  PRIVATE ${GRPC_REFLECTION_LIBRARY})

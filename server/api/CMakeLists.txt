find_package(OpenSSL 3 REQUIRED)
find_package(ZLIB REQUIRED)
find_path(BOOST_HEADERS boost/beast/http/parser.hpp REQUIRED)

# The parts that need neither gRPC nor Boost.
bitsift_library(serving
  SOURCES browser_guard.cc call_log.cc caller.cc dispatcher.cc health.cc keys.cc listen_address.cc
          listener.cc live_calls.cc log.cc metrics.cc model_admin.cc request_size.cc submission.cc
          tls.cc
  PUBLIC bitsift_engine absl::flat_hash_map absl::synchronization absl::time
  PRIVATE OpenSSL::Crypto)

# Optimizing Asio or the JSON library doubles the time to compile it, and a request spends its time
# in the engine.
bitsift_library(json_api
  SOURCES http_routes.cc json_settings.cc openai/answers.cc openai/completion_call.cc
          openai/request.cc openai/response.cc openai/routes.cc request_fields.cc
  PUBLIC bitsift_serving)
target_compile_options(bitsift_json_api PRIVATE -Og)

bitsift_library(http SOURCES http_server.cc PUBLIC bitsift_json_api PRIVATE OpenSSL::SSL)
target_include_directories(bitsift_http SYSTEM PRIVATE ${BOOST_HEADERS})
target_compile_options(bitsift_http PRIVATE -Og)

bitsift_library(api
  SOURCES admin_service.cc grpc_call.cc grpc_server.cc health_service.cc inference_service.cc
          inflate.cc messages.cc reflection_service.cc
          kserve/generation.cc kserve/service.cc kserve/stream.cc kserve/tensors.cc
  PUBLIC bitsift_proto bitsift_serving
  PRIVATE bitsift_json_api bitsift_server_proto ZLIB::ZLIB)
target_compile_options(bitsift_api PRIVATE -O1)
target_compile_definitions(bitsift_api PRIVATE BITSIFT_VERSION="${PROJECT_VERSION}")

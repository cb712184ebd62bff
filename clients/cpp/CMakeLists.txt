find_package(CURL REQUIRED)

bitsift_library(client
  SOURCES channel.cc client.cc
  PUBLIC bitsift_proto absl::status absl::statusor
  PRIVATE absl::str_format absl::strings $<BUILD_INTERFACE:bitsift_errors>)

# Apart from the rest, so that the fuzzers need no gRPC.
bitsift_library(chunks
  SOURCES loadtest/openai/chunks.cc loadtest/openai/event_stream.cc
  PUBLIC bitsift_base
  PRIVATE bitsift_utf8)

bitsift_library(client_commands
  SOURCES chat.cc connect.cc generate.cc health.cc manage.cc replies.cc
          loadtest/conversation.cc loadtest/driver.cc loadtest/grpc_transport.cc
          loadtest/loadtest.cc loadtest/page.cc loadtest/plan.cc loadtest/report.cc
          loadtest/results.cc loadtest/schedule.cc loadtest/sweep.cc loadtest/workload.cc
          loadtest/openai/discovery.cc loadtest/openai/endpoint.cc
          loadtest/openai/http_transport.cc loadtest/openai/request_body.cc
  PUBLIC bitsift_base bitsift_records
  PRIVATE bitsift_chunks bitsift_client bitsift_system absl::synchronization CURL::libcurl)

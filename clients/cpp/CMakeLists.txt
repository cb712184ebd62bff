find_package(CURL REQUIRED)

bitsift_library(client
  SOURCES channel.cc client.cc
  PUBLIC bitsift_proto absl::status absl::statusor
  PRIVATE absl::str_format absl::strings $<BUILD_INTERFACE:bitsift_errors>)

bitsift_library(client_commands
  SOURCES chat.cc connect.cc generate.cc health.cc manage.cc replies.cc
          loadtest/driver.cc loadtest/loadtest.cc loadtest/page.cc loadtest/report.cc
          loadtest/results.cc loadtest/schedule.cc loadtest/sweep.cc loadtest/workload.cc
  PUBLIC bitsift_base bitsift_records
  PRIVATE bitsift_client bitsift_system absl::synchronization CURL::libcurl)

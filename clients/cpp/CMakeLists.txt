pkg_check_modules(CLIENT_UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

bitsift_library(client SOURCES client.cc PUBLIC bitsift_proto absl::status absl::statusor)

bitsift_library(client_commands
  SOURCES chat.cc generate.cc replies.cc signal_watcher.cc utf8.cc
  PUBLIC bitsift_base
  PRIVATE bitsift_client PkgConfig::CLIENT_UTF8PROC)

find_package(CURL 7.87 REQUIRED)

bitsift_library(hub PUBLIC bitsift_checkpoint absl::time PRIVATE bitsift_utf8 CURL::libcurl)

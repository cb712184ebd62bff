bitsift_test(hub
  SOURCES cache_test.cc choice_test.cc download_test.cc gguf_test.cc hub_test.cc mock_hub.cc
          settings_test.cc
  LIBRARIES bitsift_hub)

bitsift_test(checkpoint
  SOURCES checkpoint_test.cc gptq_version_test.cc hub_test.cc hub_cache_test.cc
          hub_choice_test.cc hub_download_test.cc hub_gguf_test.cc hub_settings_test.cc
          mock_hub.cc
  LIBRARIES bitsift_checkpoint)

bitsift_test(checkpoint
  SOURCES checkpoint_test.cc gptq_version_test.cc hub_test.cc mock_hub.cc
  LIBRARIES bitsift_checkpoint)

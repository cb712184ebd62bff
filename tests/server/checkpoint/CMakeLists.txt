bitsift_test(checkpoint
  SOURCES checkpoint_test.cc hub_test.cc mock_hub.cc
  LIBRARIES bitsift_checkpoint)

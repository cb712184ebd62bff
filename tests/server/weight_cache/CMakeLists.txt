bitsift_test(weight_cache
  SOURCES loading_test.cc weight_cache_test.cc
  LIBRARIES bitsift_checkpoint bitsift_model_fixtures bitsift_weight_cache)

bitsift_test(engine
  SOURCES engine_test.cc fake_runner.cc page_pool_test.cc request_test.cc scheduler_test.cc
  LIBRARIES bitsift_engine)

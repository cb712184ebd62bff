bitsift_test(engine
  SOURCES batch_invariance_test.cc engine_test.cc fair_share_test.cc fake_runner.cc
          guided_test.cc longrope_test.cc
          page_pool_test.cc request_test.cc scheduler_test.cc sliding_window_test.cc
          snapshot_test.cc soak_test.cc state_cache_test.cc
          step_test.cc late_guiding_test.cc draft_test.cc speculation_test.cc
  LIBRARIES bitsift_devices bitsift_eval bitsift_serving)

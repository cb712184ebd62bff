bitsift_test(base SOURCES json_test.cc thread_pool_test.cc LIBRARIES bitsift_base)

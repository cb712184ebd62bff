bitsift_test(base SOURCES cgroup_test.cc json_test.cc thread_pool_test.cc LIBRARIES bitsift_base)

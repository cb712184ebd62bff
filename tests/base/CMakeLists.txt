bitsift_test(base
  SOURCES cgroup_test.cc json_test.cc sharing_test.cc thread_pool_test.cc utf8_test.cc
  LIBRARIES bitsift_base bitsift_sharing bitsift_utf8)

bitsift_test(base SOURCES json_test.cc LIBRARIES bitsift_base)
